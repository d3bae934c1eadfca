"""Golden cases for the scanning of text and tars, where the cuts into pieces shape the order.

`python -m tests.golden.scanning` adds the entries that scanning.json lacks. It never replaces one.
"""

import bz2
import codecs
import gzip
import hashlib
import io
import json
import lzma
import struct
import tarfile
import tempfile
import zlib
from itertools import islice
from pathlib import Path

import zstandard

import riffle

RECORDED = Path(__file__).with_name("scanning.json")
STEPS, CUT = 12, 3
# Each file of these has three pieces, unless it is compressed or in an encoding that cannot be entered.
ROWS = [{"id": n, "text": f'Café "{n}", déjà vu; ' + "and so on " * (n * 37 % 400)} for n in range(1100)]


def json_lines(rows=ROWS):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


def table(delimiter=",", end="\r\n"):
    cells = (row["text"].replace('"', '""').replace("; ", ";\n") for row in ROWS)
    return f"id{delimiter}text{end}" + "".join(f'{n}{delimiter}"{cell}"{end}' for n, cell in enumerate(cells))


def lines(end="\n"):
    return "".join(row["text"] + end for row in ROWS)


def tar(dialect, folder="", count=None):
    stored = io.BytesIO()
    with tarfile.open(fileobj=stored, mode="w", format=dialect) as archive:
        for row in ROWS[:count]:
            if row["id"] % 100 == 0:
                entry = tarfile.TarInfo(f"folder{row['id']}")
                entry.type = tarfile.DIRTYPE
                archive.addfile(entry)
            for ending, value in (("cls", row["id"]), ("txt", row["text"])):
                entry, data = tarfile.TarInfo(f"{folder}{row['id']}.{ending}"), str(value).encode()
                entry.size = len(data)
                archive.addfile(entry, io.BytesIO(data))
    return stored.getvalue()


def stored_gzip(data):
    """A checkpoint pins the file's bytes, and those of a compressor change with its version."""
    parts = [data[start : start + 60_000] for start in range(0, len(data), 60_000)]
    blocks = (struct.pack("<BHH", not part, len(part), len(part) ^ 0xFFFF) + part for part in [*parts, b""])
    return b"\x1f\x8b\x08" + bytes(7) + b"".join(blocks) + struct.pack("<II", zlib.crc32(data), len(data))


def stored_zstd(data):
    parts = [data[start : start + 60_000] for start in range(0, len(data), 60_000)]
    blocks = ((len(part) << 3 | (not part)).to_bytes(3, "little") + part for part in [*parts, b""])
    return b"\x28\xb5\x2f\xfd\0\x58" + b"".join(blocks)


# The files of a source, and its format's options.
CASES = {
    "jsonl": lambda: ({"a.jsonl": json_lines().encode(), "b.jsonl": json_lines(ROWS[:9]).encode()}, {}),
    "jsonl_utf16": lambda: ({"a.jsonl": codecs.BOM_UTF16_LE + json_lines().encode("utf-16-le")}, {}),
    "jsonl_gzip": lambda: ({f"{n}.jsonl.gz": stored_gzip(json_lines(ROWS[n::2]).encode()) for n in range(2)}, {}),
    "jsonl_zstd": lambda: ({f"{n}.jsonl.zst": stored_zstd(json_lines(ROWS[n::3]).encode()) for n in range(3)}, {}),
    "json_array": lambda: ({"a.json": json.dumps(ROWS, indent=1).encode("utf-8-sig")}, {}),
    "csv": lambda: ({"a.csv": ("An export\r\n\r\n" + table()).encode("utf-8-sig")}, {}),
    "csv_cp1252": lambda: ({"a.csv": table(";").encode("cp1252")}, {}),
    "csv_gzip": lambda: ({"a.csv.gz": stored_gzip(table(end="\r").encode("utf-8-sig"))}, {}),
    "tsv_unquoted": lambda: ({"a.tsv": ("text\tn\n" + lines("\t1\n")).encode()}, {}),
    "lines_utf16_unmarked": lambda: ({"a.txt": lines("\r\n").encode("utf-16-be")}, {}),
    "lines_utf32": lambda: ({"a.txt": codecs.BOM_UTF32_LE + lines().encode("utf-32-le")}, {}),
    "lines_gb18030": lambda: ({"a.txt": lines().encode("gb18030")}, {"encoding": "gb18030"}),
    "paragraphs": lambda: ({"a.txt": lines("\nmore\n \n").encode()}, {"by": "paragraph"}),
    "tar_ustar": lambda: ({"a.tar": tar(tarfile.USTAR_FORMAT)}, {}),
    "tar_gnu_long_names": lambda: ({"a.tar": tar(tarfile.GNU_FORMAT, "long/" * 30)}, {}),
    "tar_pax": lambda: ({"a.tar": tar(tarfile.PAX_FORMAT, "é/")}, {}),
    "tar_gzip": lambda: ({"a.tgz": stored_gzip(tar(tarfile.USTAR_FORMAT, count=700))}, {}),
    "tar_compressors": lambda: (
        {
            f"a.tar.{ending}": compress(tar(tarfile.GNU_FORMAT, ending, count=60))
            for ending, compress in (
                ("gz", gzip.compress),
                ("bz2", bz2.compress),
                ("xz", lzma.compress),
                ("zst", zstandard.compress),
            )
        },
        {},
    ),
    # These need options or compressions that came after the first release.
    "json_field": lambda: ({"a.json": json.dumps({"version": 1, "data": ROWS, "n": 2}).encode()}, {"field": "data"}),
    "jsonl_as_json": lambda: ({"a.jsonl": json_lines().encode()}, {"as_json": ["text"]}),
    "csv_escape": lambda: ({"a.csv": table().replace('""', '\\"').encode()}, {"escape": "backslash"}),
    "tar_by_key": lambda: ({f"{n}.tar": tar(tarfile.GNU_FORMAT, f"{n}/", 300) for n in range(2)}, {"group": "key"}),
    "tar_by_name": lambda: ({f"{n}.tar": tar(tarfile.GNU_FORMAT, f"a/{n}_", 300) for n in range(2)}, {"group": "name"}),
    "jsonl_xz_bzip2": lambda: (
        {
            "a.jsonl.xz": lzma.compress(json_lines(ROWS[:90]).encode()),
            "b.jsonl.bz2": bz2.compress(json_lines(ROWS[90:150]).encode()),
        },
        {},
    ),
}
WITHOUT_CHECKPOINT = ("tar_compressors", "jsonl_xz_bzip2")


def write_case(folder, name):
    files, options = CASES[name]()
    (folder / name).mkdir()
    for file, content in files.items():
        (folder / name / file).write_bytes(content)
    source = {"name": name, "path": name} | ({"format": options} if options else {})
    recipe = folder / f"{name}.yaml"
    recipe.write_text(json.dumps({"seed": 11, "shuffle": {"window": "2MiB"}, "sources": [source]}))
    return recipe


def digest(stream, steps=STEPS):
    batches = [{name: list(map(str, batch[name])) for name in sorted(batch)} for batch in islice(stream, steps)]
    return hashlib.sha256(json.dumps(batches).encode()).hexdigest()[:32]


def digest_from(recipe, checkpoint=None):
    with riffle.Stream(recipe, batch_size=100, resume=checkpoint) as stream:
        return digest(stream)


def entry_of(folder, name):
    recipe = write_case(folder, name)
    entry = {"start": digest_from(recipe)}
    if name not in WITHOUT_CHECKPOINT:
        with riffle.Stream(recipe, batch_size=100) as stream:
            digest(stream, CUT)
        entry |= {"checkpoint": stream.checkpoint(), "then": digest_from(recipe, stream.checkpoint())}
    return entry


if __name__ == "__main__":
    entries = json.loads(RECORDED.read_text()) if RECORDED.exists() else {}
    with tempfile.TemporaryDirectory() as temporary:
        entries |= {name: entry_of(Path(temporary), name) for name in CASES if name not in entries}
    RECORDED.write_text(json.dumps(entries, indent=2) + "\n")
