"""Bad samples, replicas, memory and the commands."""

import itertools
import threading
import urllib.request

import numpy as np
import pyarrow as pa
import pytest

import riffle
from riffle import RecipeError
from riffle_server.stages.media import decode, options
from riffle_server.workers.pool import POOL
from tests.cases.streams import write, write_jsonl
from tests.editing.data import samples
from tests.media.crashing import Crashing
from tests.media.data import coordinates, image_file, sound_file, write_table
from tests.support.commands import json_lines, run_here
from tests.support.servers import free_port, write_recipe
from tests.support.web import ranged, web_server

CROPS = {"image": {"image": {"size": 4, "crop": "random"}}}


def photos(folder, count, **keys):
    for number in range(count):
        write(folder / f"{number}.png", image_file(coordinates(number % 256, 12, 16)))
    rows = [{"id": number + 1, "file": f"{number}.png"} for number in range(count)]
    source = {"name": "a", "path": str(write_jsonl(folder / "m.jsonl", rows)), "load": {"image": "file"}}
    return {"sources": [source], "decode": CROPS, **keys}


def metric(port, name):
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(f"http://127.0.0.1:{port}/metrics") as page:
        return next(float(line.split()[1]) for line in page.read().decode().splitlines() if line.startswith(name))


def test_a_bad_sample_becomes_a_filler_that_is_counted_and_logged_and_nothing_else_moves(tmp_path, serve, caplog):
    recipe = photos(tmp_path, 40, on_bad_sample="filler")
    sound = samples(recipe, 3, world_size=2)
    bad = {number + 1: write(tmp_path / f"{number}.png", b"not an image") for number in (0, 17, 18)}
    blank = {"id": 0, "file": "", "image": np.zeros((4, 4, 3)).tolist(), "valid": False}
    assert samples(recipe, 5) == [row | blank if row["id"] in bad else row for row in sound]

    caplog.clear()
    server = serve(write_recipe(tmp_path / "mix.yaml", recipe), "--metrics", f"127.0.0.1:{(port := free_port())}")
    with riffle.Stream("mix", 40, server=server.address) as stream:
        assert stream.batch_at(0).valid.sum() == 37
    assert metric(port, "riffle_bad_samples_total") == 3
    for path in bad.values():
        assert f"{path} cannot be decoded" in caplog.text and f"{path} cannot be decoded" in server.log.read_text()


def test_a_flood_of_bad_samples_is_not_a_flood_of_warnings(tmp_path, caplog):
    recipe = {"sources": [write_table(tmp_path / "a.parquet", image=[b"x"] * 600)], "on_bad_sample": "filler"}
    with riffle.Stream(recipe | {"decode": CROPS}, 600) as stream:
        assert not stream.batch_at(0).valid.any()
    assert [message.split()[-1] for message in caplog.messages[98:]] == ["99.", "100.", "128.", "256.", "512."]


def test_only_the_sample_that_crashes_the_decoder_is_bad():
    decoder, contents = Crashing((1, 1)), pa.array([b"abc", b"crash"])
    images, causes = decode._in_workers(decoder, contents, [(decoder, 0)] * 2, "x")
    POOL.end_idle(0)
    assert (images.to_pylist(), causes) == ([[[[3, 3, 3]]], None], {1: "the library crashes on it"})


def test_replicas_divide_the_files_of_one_block_and_give_the_same_crops(tmp_path, serve):
    recipe, ports = photos(tmp_path, 200, on_bad_sample="filler"), [free_port(), free_port()]
    write(tmp_path / "7.png", b"not an image")
    file = write_recipe(tmp_path / "mix.yaml", recipe)
    addresses = ",".join(serve(file, "--metrics", f"127.0.0.1:{port}").address for port in ports)
    assert samples("mix", 1, server=addresses) == samples(recipe, 16)
    opened, sent = ([metric(port, f"riffle_{name}") for port in ports] for name in ("storage_opens", "sent_samples"))
    assert min(sent) > 60 and max(opened) < 0.8 * sum(sent)


def test_a_store_that_hangs_stalls_no_other_recipe(tmp_path):
    is_up, asked = threading.Event(), threading.Event()

    def answer(request):
        asked.set()
        is_up.wait()
        return ranged(request.headers["Range"], image_file(coordinates()))

    with web_server(answer) as address:
        is_up.set()
        recipe = photos(tmp_path / "far", 4, load_root=address)
        streams = [riffle.Stream(recipe, 1, rank=rank, world_size=4) for rank in range(4)]
        is_up.clear()
        asked.clear()
        waiting = [threading.Thread(target=stream.batch_at, args=(0,)) for stream in streams]
        for thread in waiting:
            thread.start()
        asked.wait()
        try:
            assert len(samples(photos(tmp_path / "near", 8))) == 8
            assert all(thread.is_alive() for thread in waiting)
        finally:
            is_up.set()
        for thread, stream in zip(waiting, streams, strict=True):
            thread.join()
            stream.close()


def test_the_work_ahead_follows_the_size_of_decoded_samples(tmp_path, serve):
    """A row of 20 bytes names a file of 200, which decodes to a megabyte."""
    write(tmp_path / "quiet.flac", sound_file(np.zeros(1 << 18), 16_000, "FLAC"))
    source = {"path": write_jsonl(tmp_path / "m.jsonl", [{"file": "quiet.flac"}] * 5000), "load": {"x": "file"}}
    recipe = write_recipe(tmp_path / "mix.yaml", {"sources": [source], "decode": {"x": {"audio": {"rate": 16_000}}}})
    server = serve(recipe, "--memory", "256MiB", "--metrics", f"127.0.0.1:{(port := free_port())}")
    with riffle.Stream("mix", 2, server=server.address) as stream:
        for taken, batch in enumerate(itertools.islice(stream, 30), 1):
            assert batch["x"][0].nbytes == 1 << 20
            assert metric(port, "riffle_storage_opens") - 2 * taken <= 256 // 8
    with pytest.raises(RecipeError, match=r"a batch of 200 samples takes about 200.*Lower batch_size"):
        riffle.Stream("mix", 200, server=server.address)


def test_tiny_samples_are_not_fetched_by_the_thousand_for_one_batch(tmp_path, serve):
    write(tmp_path / "a", b"a")
    source = {"path": write_jsonl(tmp_path / "m.jsonl", [{"file": "a"}] * 9000), "load": {"x": "file"}}
    recipe = write_recipe(tmp_path / "mix.yaml", {"sources": [source]})
    server = serve(recipe, "--metrics", f"127.0.0.1:{(port := free_port())}")
    with riffle.Stream("mix", 8, server=server.address) as stream:
        next(iter(stream))
        assert metric(port, "riffle_storage_requests_total") < 1500


def test_plan_and_peek_show_what_is_decoded(tmp_path):
    recipe = write_recipe(tmp_path / "mix.yaml", photos(tmp_path, 6))
    assert "image  uint8   [4, 4, 3]" in run_here("plan", recipe)[0]
    assert [row["image"] for row in json_lines("peek", recipe, "--all")] == [row["image"] for row in samples(recipe)]


def test_a_missing_extra_gives_its_install_command(tmp_path, monkeypatch):
    monkeypatch.setattr(options, "find_spec", lambda name: None)
    with pytest.raises(RecipeError, match=r'pip install "riffle-data\[image\]"'):
        run_here("plan", write_recipe(tmp_path / "mix.yaml", photos(tmp_path, 1)))
