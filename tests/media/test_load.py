"""`load` fetches what rows name, and nothing outside its root."""

import os

import pytest

import riffle
from riffle import DataError, RecipeError, Unavailable
from tests.cases.streams import write, write_jsonl
from tests.editing.data import samples
from tests.media.data import first_batch, write_table
from tests.support.s3_proxy import S3Proxy
from tests.support.servers import write_recipe
from tests.support.web import ranged, web_server


def manifest(path, names, **keys):
    return {
        "name": "a",
        "path": str(write_jsonl(path, [{"file": name} for name in names])),
        "load": {"x": "file"},
    } | keys


@pytest.mark.parametrize("scan", ["full", "lazy"])
def test_each_sample_gets_the_file_that_its_row_names(tmp_path, scan):
    names = [f"sounds/é {number}*.wav" for number in range(60)]
    for name in names:
        write(tmp_path / name, name.encode() * 50)
    found = samples({"sources": [manifest(tmp_path / "clips.jsonl", names, scan=scan)], "epoch": 60}, 7, world_size=2)
    assert names != [row["file"] for row in found] and sorted(names) == sorted(row["file"] for row in found)
    assert all(row["x"] == row["file"].encode() * 50 for row in found)


def test_any_spelling_of_a_path_inside_the_root_is_read(tmp_path):
    file = write(tmp_path / "real" / "sub" / "a", b"a")
    (tmp_path / "root").symlink_to("real")
    (tmp_path / "real" / "link").symlink_to("sub/a")
    write(tmp_path / "real" / "..dots", b"")
    names = ["sub/a", "./sub//a", "sub/../sub/a", "link", str(file), f"file://{tmp_path}/root/link", "..dots", "", None]
    assert first_batch(manifest(tmp_path / "root" / "m.jsonl", names))["x"] == [b"a"] * 6 + [b"", None, None]


def test_paths_start_at_load_root_or_else_at_the_folder_that_the_source_names(tmp_path):
    for folder in ("jan", "feb", "jan/tables", "other"):
        write(tmp_path / folder / ".a", folder.encode())
    tables = [manifest(tmp_path / month / "tables" / "m.jsonl", [".a"])["path"] for month in ("jan", "feb")]
    listing = write(tmp_path / "other" / "manifest.txt", tables[0])

    def loaded(path, **keys):
        return sorted(first_batch({"path": path, "load": {"x": "file"}, **keys})["x"])

    assert loaded(tables[0]) == [b"jan/tables"]
    assert loaded(f"{tmp_path}/jan/") == loaded(f"{tmp_path}/jan/*/*.jsonl") == [b"jan"]
    assert loaded([f"{tmp_path}/jan", f"{tmp_path}/feb"]) == [b"feb", b"jan"]
    assert loaded(str(listing)) == loaded(tables[0], load_root=f"{tmp_path}/other") == [b"other"]


@pytest.mark.parametrize(
    "name", ["../root2/pipe", "sub/../../root2/pipe", "link", "folder/pipe", "folder/../root2/pipe", "{}/root2/pipe"]
)
def test_a_path_that_leads_outside_the_root_is_refused_before_it_is_opened(tmp_path, name):
    """A look at the pipe would give another error."""
    source = manifest(tmp_path / "root" / "m.jsonl", [name.format(tmp_path)])
    (tmp_path / "root2").mkdir()
    os.mkfifo(tmp_path / "root2" / "pipe")
    (tmp_path / "root" / "link").symlink_to("../root2/pipe")
    (tmp_path / "root" / "folder").symlink_to("../root2")
    with pytest.raises(DataError, match=f"row 0 of .*m.jsonl names .* outside {tmp_path}/root. .*`load_root`"):
        first_batch(source, on_bad_sample="filler")


def test_the_fix_for_links_into_a_folder_beside_the_root_works(tmp_path):
    source = manifest(tmp_path / "snapshots" / "0" / "m.jsonl", ["a", "../../blobs/1"])
    (tmp_path / "snapshots" / "0" / "a").symlink_to(write(tmp_path / "blobs" / "1", b"a"))
    with pytest.raises(DataError, match=r"`load_root`.*template"):
        first_batch(source)
    fix = {"load_root": str(tmp_path), "template": {"path": "snapshots/0/{file}"}, "load": {"x": "path"}}
    assert first_batch(source | fix)["x"] == [b"a", b"a"]


def test_in_a_store_a_file_takes_one_request_and_a_path_outside_takes_none(tmp_path, s3):
    root = f"{s3.new_prefix()}/root"
    s3.put(f"{root}/a b.wav", b"inside")
    s3.put(f"{root}2/b", b"outside")
    with S3Proxy(s3) as proxy:
        keys = {"load_root": root, "storage": proxy.options}
        for number, name in enumerate(["../root2/b", f"{root}2/b", f"{root}/../root2/b", "s3://other/b", "/b"]):
            with pytest.raises(DataError, match=f"outside {root}"):
                first_batch(manifest(tmp_path / f"{number}.jsonl", [name], **keys))
        with pytest.raises(DataError, match=f"outside {tmp_path}"):
            first_batch(manifest(tmp_path / "local.jsonl", [f"{root}/a b.wav"], storage=proxy.options))
        assert proxy.requests == 0

        source = manifest(tmp_path / "m.jsonl", ["a b.wav", f"{root}/a b.wav", "x/../a b.wav"] * 10, **keys)
        assert riffle.Dataset({"sources": [source]}).__getitems__(list(range(30)))[29]["x"] == b"inside"
        assert proxy.requests == 30 + 4  # and those that measure a sample
        with pytest.raises(DataError, match=f"names the file {root}/gone, which is not there"):
            first_batch(manifest(tmp_path / "gone.jsonl", ["gone"], **keys), on_bad_sample="filler")


def test_on_the_web_no_spelling_of_a_parent_folder_is_sent(tmp_path):
    asked = set()

    def answer(request):
        asked.add(request.path)
        return ranged(request.headers["Range"], b"inside")

    with web_server(answer) as address:
        root = f"{address}/root"
        for number, name in enumerate(["../b", f"{root}/%2e%2e/b", f"{root}/..%2Fb", "..\\b", f"{address}/b"]):
            with pytest.raises(DataError, match=f"outside {root}"):
                first_batch(manifest(tmp_path / f"{number}.jsonl", [name], load_root=root))
        assert first_batch(manifest(tmp_path / "m.jsonl", ["a #1?.wav"], load_root=root))["x"] == [b"inside"]
    assert asked == {"/root/a%20%231%3F.wav"}


def test_a_fault_of_the_storage_is_never_a_filler(tmp_path, s3, serve):
    write(tmp_path / "pointer", b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n")
    os.truncate(write(tmp_path / "huge", b""), (1 << 30) + 1)
    for name, cause in {"gone": "which is not there", "pointer": "Git LFS", "huge": "over the limit"}.items():
        with pytest.raises(DataError, match=f"{tmp_path}/{name}.*{cause}"):
            first_batch(manifest(tmp_path / f"{name}.jsonl", [name]), on_bad_sample="filler")

    s3.put(f"{(root := s3.new_prefix())}/a", b"a")
    with S3Proxy(s3) as proxy:
        source = manifest(tmp_path / "m.jsonl", ["a"], load_root=root, storage=proxy.options)
        recipe = write_recipe(tmp_path / "mix.yaml", {"sources": [source], "on_bad_sample": "filler"})
        server = riffle.Server(serve(recipe, env={"RIFFLE_STORAGE_PATIENCE": "0"}).address, patience=0.2)
        with riffle.Stream("mix", 1, server=server) as stream:
            proxy.throttled_names.add("a")
            with pytest.raises(Unavailable, match=f"Cannot read {root}/a"):
                next(iter(stream))


def test_a_banned_row_is_not_loaded(tmp_path):
    write(tmp_path / "a", b"a")
    ban = write_jsonl(tmp_path / "ban.jsonl", [{"source": "a", "shard": "m.jsonl", "row": 0}])
    batch = first_batch(manifest(tmp_path / "m.jsonl", ["gone", "a"]), ban=str(ban))
    assert (batch["x"], batch.valid.tolist()) == ([b"", b"a"], [False, True])


def test_paths_may_come_from_a_template_a_field_a_list_or_the_hubs_struct(tmp_path):
    write(tmp_path / "1.bin", b"one")
    write(tmp_path / "2.bin", b"two")
    hub = [{"bytes": None, "path": "1.bin"}, {"bytes": b"kept", "path": "2.bin"}]
    meta, lists = ['{"at": "2.bin"}', "{}"], [["2.bin", "1.bin"], []]
    source = {
        "path": write_table(tmp_path / "rows.parquet", id=[1, 2], meta=meta, lists=lists, hub=hub),
        "template": {"file": "{id}.bin"},
        "load": {"made": "file", "field": "meta.at", "lists": "lists", "hub": "hub", "unused": "meta"},
        "columns": [{"renamed": "made"}, "field", "lists", "hub"],
    }
    assert dict(first_batch(source)) == {
        "renamed": [b"one", b"two"],
        "field": [b"two", None],
        "lists": [[b"two", b"one"], []],
        "hub": [b"one", b"kept"],
    }


def test_a_template_makes_paths_of_bytes_as_tfrecord_stores_them(tmp_path):
    write(tmp_path / "é", b"one")
    source = {"path": write_table(tmp_path / "rows.parquet", name=["é".encode()]), "template": {"file": "{name}"}}
    assert first_batch(source | {"load": {"x": "file"}})["x"] == [b"one"]


def test_a_loaded_column_shares_batches_with_one_that_is_stored(tmp_path):
    write(tmp_path / "a", b"loaded")
    sources = [manifest(tmp_path / "m.jsonl", ["a"]), write_table(tmp_path / "b.parquet", x=[b"a"])]
    assert sorted(first_batch(None, sources=sources)["x"]) == [b"a", b"loaded"]


def test_mistakes_are_refused_with_their_fix(tmp_path):
    table = write_table(tmp_path / "a.parquet", id=[1], input_ids=[[1]], hub=[{"bytes": None, "path": "a.png"}])
    with pytest.raises(RecipeError, match=r"`load` needs paths, but column 'id' holds int64.*`template"):
        first_batch({"path": table, "load": {"x": "id"}})
    with pytest.raises(RecipeError, match="load names column 'hbu', which it lacks"):
        first_batch({"path": table, "load": {"x": "hbu"}})
    with pytest.raises(RecipeError, match="`pack` keeps only tokens"):
        first_batch({"path": table, "load": {"x": "hub"}}, pack={"length": 1})
    with pytest.raises(DataError, match=r"holds the path 'a.png', but not .* `load: \{hub: hub\}`"):
        first_batch(table, decode={"hub": {"image": {}}}, on_bad_sample="filler")
