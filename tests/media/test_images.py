"""Images as real collections hold them come out upright, in RGB."""

import io
import struct
import tarfile
import zlib

import numpy as np
import pyarrow as pa
import pytest
from PIL import Image, ImageOps

from riffle import DataError, RecipeError
from tests.cases.streams import write
from tests.media.data import COLOURS, coordinates, decoded, first_batch, image_file, quarters, write_table

PLAIN, WHOLE = Image.fromarray(quarters()), {"image": {}}
GREYS = np.array([[20, 90], [160, 240]], np.uint8)
GREY = GREYS.repeat(24, axis=0).repeat(32, axis=1)
WHITE_CORNER = np.where([[[1], [0]], [[0], [0]]], 255, COLOURS.astype(int))


def middles(image):
    """Of the four quarters."""
    height, width, _ = image.shape
    return image[height // 4 :: height // 2, width // 4 :: width // 2].astype(int)


def with_alpha(image, corner):
    alpha = np.full((48, 64), 255, np.uint8)
    alpha[:24, :32] = corner
    return np.dstack([image, alpha])


def png_chunk(kind, data):
    return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))


def png_of(width, height, depth, colour_type, rows):
    header = png_chunk(b"IHDR", struct.pack(">IIBBBBB", width, height, depth, colour_type, 0, 0, 0))
    pixels = png_chunk(b"IDAT", zlib.compress(b"".join(b"\0" + row.tobytes() for row in rows)))
    return b"\x89PNG\r\n\x1a\n" + header + pixels + png_chunk(b"IEND", b"")


def untidy_files():
    palette, grey, deep = PLAIN.quantize(4), GREYS[..., None].repeat(3, axis=2), GREY.astype(np.uint16) * 257
    corner = {"transparency": palette.getpixel((0, 0))}
    white_grey = np.where([[[1], [0]], [[0], [0]]], 255, grey)
    jpeg = image_file(PLAIN, "JPEG", quality=95)
    return {
        **{name: (image_file(PLAIN, name), COLOURS) for name in ("PNG", "BMP", "TIFF", "GIF", "PPM", "JPEG2000")},
        **{name: (image_file(PLAIN, name, quality=95), COLOURS) for name in ("JPEG", "WEBP", "AVIF")},
        "progressive": (image_file(PLAIN, "JPEG", quality=95, progressive=True), COLOURS),
        "bytes after the end": (jpeg + b"camera notes", COLOURS),
        "damaged EXIF": (image_file(PLAIN, "JPEG", quality=95, exif=b"Exif\0\0not a table"), COLOURS),
        "CMYK JPEG": (image_file(PLAIN.convert("CMYK"), "JPEG", quality=95), COLOURS),
        "CMYK TIFF": (image_file(PLAIN.convert("CMYK"), "TIFF"), COLOURS),
        "grey JPEG": (image_file(GREY, "JPEG"), grey),
        "one bit": (image_file(GREY > 100), 255 * (grey > 100)),
        "palette": (image_file(palette), COLOURS),
        "16-bit grey PNG": (image_file(deep), grey),
        "16-bit grey TIFF": (image_file(Image.frombytes("I;16B", (64, 48), deep.astype(">u2").data), "TIFF"), grey),
        "16-bit PGM": (image_file(deep, "PPM"), grey),
        "16-bit RGB": (png_of(64, 48, 16, 2, (quarters().astype(np.uint16) * 257).astype(">u2")), COLOURS),
        "transparent": (image_file(with_alpha(quarters(), 0)), WHITE_CORNER),
        "half transparent": (image_file(with_alpha(quarters(), 128)), (WHITE_CORNER + COLOURS) // 2),
        "transparent grey": (image_file(with_alpha(GREY, 0)), white_grey),
        "transparent 16-bit grey": (image_file(deep, transparency=20 * 257), white_grey),
        "transparent colour": (image_file(PLAIN, transparency=(220, 30, 30)), WHITE_CORNER),
        "transparent palette": (image_file(palette, **corner), WHITE_CORNER),
        "transparent GIF": (image_file(palette, "GIF", **corner), WHITE_CORNER),
        "animated": (image_file(PLAIN, "GIF", save_all=True, append_images=[PLAIN.rotate(180)]), COLOURS),
    }


@pytest.mark.parametrize(("options", "shape"), [({}, (48, 64, 3)), ({"size": [16, 24], "crop": "none"}, (16, 24, 3))])
def test_an_untidy_folder_comes_out_right_whatever_its_files_are_called(tmp_path, options, shape):
    files = untidy_files()
    for name, (content, _) in files.items():
        write(tmp_path / f"{name}.jpg", content)
    batch = first_batch(str(tmp_path), decode={"bytes": {"image": options}})
    assert len(batch["file"]) == len(files)
    for name, image in zip(batch["file"], batch["bytes"], strict=True):
        assert (image.shape, image.dtype) == (shape, np.uint8), name
        assert np.abs(middles(image) - files[name[:-4]][1]).max() <= 5, name


@pytest.mark.parametrize("format", ["JPEG", "PNG", "TIFF", "WEBP"])
def test_every_exif_orientation_is_undone_before_the_crop(tmp_path, format):
    files = []
    for orientation in range(1, 9):
        (exif := Image.Exif())[0x0112] = orientation
        files.append(image_file(coordinates(), format, exif=exif, **{} if format == "TIFF" else {"quality": 95}))
    upright = [ImageOps.exif_transpose(Image.open(io.BytesIO(file))) for file in files]
    assert len({each.tobytes() for each in upright}) == 8
    for found, expected in zip(decoded(tmp_path, files, WHOLE), upright, strict=True):
        np.testing.assert_array_equal(found, expected)
    # So small that a JPEG is decoded at a lower scale.
    for found, expected in zip(decoded(tmp_path, files, {"image": {"size": [6, 12]}}), upright, strict=True):
        assert np.abs(found - np.asarray(ImageOps.fit(expected, (12, 6), Image.BILINEAR), int)).max() <= 6


def test_shrinking_leaves_no_aliasing_and_tiny_images_grow(tmp_path):
    stripes = np.tile(np.array([0, 255], np.uint8), (301, 150))
    files = [image_file(each) for each in (stripes, np.full((1, 1), 77, np.uint8), np.full((1, 500), 77, np.uint8))]
    for crop in ("center", "random", "none"):
        images = decoded(tmp_path, files, {"image": {"size": 17, "crop": crop}})
        assert images.shape == (3, 17, 17, 3)
        assert np.abs(images[0] - 127.5).max() < 12 and (images[1:] == 77).all()


def test_an_evaluation_takes_the_middle_and_never_flips(tmp_path):
    files, chance = [image_file(coordinates())] * 8, {"image": {"size": 16, "crop": "random", "flip": True}}
    middle = decoded(tmp_path, files, {"image": {"size": 16}})
    assert len({image.tobytes() for image in decoded(tmp_path, files, chance)}) == 8
    np.testing.assert_array_equal(decoded(tmp_path, files, chance, stream={"evaluation": True}), middle)


def test_bytes_may_lie_in_a_tar_a_struct_or_the_hubs_image_column(tmp_path):
    file = image_file(PLAIN)
    with tarfile.open(tmp_path / "0.tar", "w") as tar:
        (member := tarfile.TarInfo("a.png")).size = len(file)
        tar.addfile(member, io.BytesIO(file))
    hub = write_table(tmp_path / "hub.parquet", image=[{"bytes": file, "path": "a.png"}], meta=[{"thumb": file}])
    for source, column in [(str(tmp_path / "0.tar"), "png"), (hub, "image"), (hub, "meta.thumb")]:
        np.testing.assert_array_equal(first_batch(source, decode={column: WHOLE})[column][0], quarters())


def test_bytes_may_be_arrays_of_uint8_as_in_hdf5_but_pixels_are_refused(tmp_path):
    h5py = pytest.importorskip("h5py")
    files = [image_file(coordinates(blue, 8, 8 + blue)) for blue in range(6)]
    padded = np.array([list(file.ljust(300, b"\0")) for file in files], np.uint8)
    with h5py.File(path := str(tmp_path / "episode.h5"), "w") as file:
        file["padded"], file["cameras"] = padded, np.stack([padded, padded[::-1]], axis=1)
        file["opaque"], file["pixels"] = padded.view("V300")[:, 0], np.zeros((6, 8, 8, 3), np.uint8)
        file.create_dataset("ragged", 6, h5py.vlen_dtype(np.uint8))[:] = [np.frombuffer(each, "u1") for each in files]
    small = {"image": {"size": 2}}
    batch = first_batch(path, decode=dict.fromkeys(["padded", "opaque", "ragged", "cameras"], small))
    for name in ("padded", "opaque", "ragged"):
        assert batch[name][:, 0, 0, 2].tolist() == list(range(6)), name
    assert batch["cameras"][:, :, 0, 0, 2].tolist() == [[blue, 5 - blue] for blue in range(6)]
    some = decoded(tmp_path, pa.array([None, list(files[1]), None, list(files[2])], pa.list_(pa.uint8())), WHOLE)
    assert [each if each is None else each.shape[1] for each in some] == [None, 9, None, 10]
    with pytest.raises(RecipeError, match="not files' bytes"):
        first_batch(path, decode={"pixels": small})


def test_nulls_stay_nulls(tmp_path):
    files = [None, image_file(PLAIN)]
    assert decoded(tmp_path, files, WHOLE)[0] is None
    assert decoded(tmp_path, files, {"image": {"size": 4}}).mask.all(axis=(1, 2, 3)).tolist() == [True, False]


def test_the_images_of_one_sample_share_their_crop(tmp_path):
    frames, chance = [image_file(coordinates(blue)) for blue in (1, 2, 3)], {"size": 8, "crop": "random", "flip": True}
    clips = decoded(tmp_path, pa.array([frames, frames], pa.list_(pa.binary(), 3)), {"image": chance})
    assert clips.shape == (2, 3, 8, 8, 3) and clips[:, :, 0, 0, 2].tolist() == [[1, 2, 3]] * 2
    assert (clips[:, :1, ..., :2] == clips[..., :2]).all() and (clips[0] != clips[1]).any()
    lists = decoded(tmp_path, [frames[:1], None, frames[1:]], {"image": chance})
    assert [each if each is None else each[:, 0, 0, 2].tolist() for each in lists] == [[1], None, [2, 3]]


def test_sources_may_differ_in_their_columns_and_augmentations_but_not_in_shape(tmp_path):
    files = [image_file(PLAIN)] * 12
    a, b = ({"name": name, "path": write_table(tmp_path / f"{name}.parquet", x=files)} for name in "ab")
    sources = [a, b | {"decode": {"x": {"image": {"size": 8, "flip": True}}}}]
    sources.append({"name": "c", "path": write_table(tmp_path / "c.parquet", y=[1] * 12)})
    batch = first_batch(None, sources=sources, decode={"x": {"image": {"size": 8}}})
    corners = {(name, image[0, 0].tolist()[0]) for name, image in zip(batch.source, batch["x"], strict=True)}
    assert corners == {("a", 220), ("b", 220), ("b", 30), ("c", None)}
    for other in ({"x": {"image": {"size": 9}}}, None):
        with pytest.raises(RecipeError, match=r'source "b" does not decode column .x. to the same shape as "a"'):
            first_batch(None, sources=[a, b | {"decode": other}], decode={"x": {"image": {"size": 8}}})


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (png_of(20_000, 10_000, 8, 0, []), "its header states over 134,217,728 pixels"),
        (png_of(1 << 20, 1 << 20, 8, 0, []), "its header states over 134,217,728 pixels"),
        (image_file(coordinates(), "JPEG")[:-200], "image file is truncated"),
        (image_file(coordinates())[:-60], "truncated"),
        (image_file(PLAIN, "EPS"), "it does not begin as JPEG, PNG"),
        (b"<html>Not found</html>", "it does not begin as JPEG, PNG"),
        (image_file(np.ones((4, 4), np.float32), "TIFF"), "floating-point"),
    ],
    ids=["large", "huge", "short JPEG", "short PNG", "EPS", "HTML", "floats"],
)
def test_a_file_that_cannot_be_decoded_is_named_with_the_cause(tmp_path, content, cause):
    write(tmp_path / "cat" / "good.png", image_file(PLAIN))
    bad = write(tmp_path / "dog" / "bad.png", content)
    source = {"path": str(tmp_path), "columns": {"image": "bytes"}}
    with pytest.raises(DataError, match=f"{bad}.*cannot be decoded as an image: .*{cause}.*on_bad_sample: filler"):
        first_batch(source, decode={"image": {"image": {"size": 8}}})


@pytest.mark.parametrize(
    ("decode", "message"),
    [
        ({"imgae": WHOLE}, "has a column 'imgae'. Did you mean 'image'"),
        ({"name": WHOLE}, r"holds string, not files' bytes. If those are paths, add `load: \{name: name\}`"),
        ({"image": {"image": {"crop": "random"}}}, "a crop needs a size"),
        ({"image": {"image": {"size": [1, 2, 3]}}}, r"one number, or \[height, width\]"),
        ({"image": {"image": {"size": 0}}}, "a whole number that is 1 or more"),
        ({"image": {"image": {"size": 8, "crop": "centre"}}}, "Did you mean 'center'"),
        ({"image": {"image": {}, "audio": {"rate": 8000}}}, "not both"),
        ({"image": {"audio": {}}}, "`rate` is missing"),
    ],
)
def test_a_mistake_in_decode_is_refused_when_the_stream_opens(tmp_path, decode, message):
    with pytest.raises(RecipeError, match=message):
        first_batch(write_table(tmp_path / "a.parquet", image=[b"x"], name=["x"]), decode=decode)
