import contextlib
import json
import os
import random

import grpc
import pytest

import riffle
from riffle._wire import checkpoint as _checkpoint
from riffle.v1 import riffle_pb2 as pb
from riffle_server.service.requests import MAX_BATCH, MAX_REQUEST_BYTES
from tests.server.service.helpers import (
    ask,
    eventually,
    job_in,
    open_request,
    plain_channel,
    raw_read,
    status,
    take,
    write_recipes,
    write_rows,
)
from tests.support.s3 import SPARE_KEY, SPARE_SECRET
from tests.support.servers import write_recipe

REFUSED = grpc.StatusCode.INVALID_ARGUMENT


@pytest.fixture
def bystander(common):
    """A stream that must go on undisturbed, at a server that logs no traceback."""
    with riffle.Stream("mix", 2, server=common.address) as stream:
        expected = take(stream, 20)
    with riffle.Stream("mix", 2, server=common.address) as stream:
        before = take(stream, 10)
        yield stream
        assert before + take(stream, 10) == expected
    assert "traceback" not in common.log.read_text()


@pytest.mark.parametrize("name", ["../mix", "a/../../b", "..", "..\\mix", "x" * 257])
def test_a_name_that_leaves_its_folder_or_is_too_long_is_refused(common, bystander, name):
    checkpoint = _checkpoint.decode(bystander.checkpoint())
    for recipe, job, label in [(name, "run", "a"), ("mix", name, "a"), ("mix", "run", name)]:
        about = {"recipe": pb.RecipeRef(name=recipe), "job": job}
        with pytest.raises(riffle.RecipeError, match="the name of the"):
            ask(common.address, "Commit", pb.CommitRequest(label=label, checkpoint=checkpoint, **about), pb.CommitReply)
        if label == "a":
            with pytest.raises(riffle.RecipeError, match="the name of the"):
                ask(common.address, "Commits", pb.CommitsRequest(**about), pb.CommitsReply)
            with raw_read(common.address, open_request(**about)) as call:
                assert call.code() == REFUSED


def test_a_shared_server_reads_no_path_that_a_client_sends(common, bystander):
    path = str(common.recipes / "mix.yaml")
    for recipe in [{"name": path}, {"path": path}, {"json": (common.recipes / "mix.yaml").read_text()}, {"name": "\0"}]:
        with raw_read(common.address, open_request(recipe=pb.RecipeRef(**recipe))) as call:
            assert call.code() == REFUSED


def test_a_commit_needs_a_served_recipe_and_a_sound_checkpoint(common):
    for recipe, error in [("unknown", riffle.RecipeError), ("mix", riffle.CheckpointError)]:
        request = pb.CommitRequest(recipe=pb.RecipeRef(name=recipe), job="unsound", label="a")
        with pytest.raises(error):
            ask(common.address, "Commit", request, pb.CommitReply)
    assert not list((common.home / "state").rglob("unsound"))


@pytest.mark.parametrize(
    "requests",
    [
        [b"\xff\xff\xff"],
        [b""],
        [pb.Request(ack=pb.Ack(spans=1))],
        [open_request(), b"\xff\xff\xff"],
        [open_request(), open_request()],
        [open_request(), pb.Request(start=pb.Start(replicas=[1, 2]))],
        [open_request(), pb.Request(fetch=pb.Fetch(indexes=[2**64 - 1]))],
        [open_request(world_size=0)],
        [open_request(batch_size=0)],
        [open_request(batch_size=MAX_BATCH + 1)],
        [open_request(worker=2, workers=2)],
        [open_request(split="")],
        [open_request(seek_step=2**64 - 1)],
        [open_request(reweight=pb.Weights(by_name={"web": "1e999999999"}))],
    ],
)
def test_a_malformed_read_is_refused(common, bystander, requests):
    with raw_read(common.address, *requests) as call, pytest.raises(grpc.RpcError) as refusal:
        list(call)
    assert refusal.value.code() == REFUSED


def test_random_bytes_get_a_clean_answer_from_every_call(common, bystander):
    chance = random.Random(7)
    sound = pb.CommitRequest(
        recipe=pb.RecipeRef(name="mix"), job="fuzz", label="a", checkpoint=_checkpoint.decode(bystander.checkpoint())
    ).SerializeToString()
    codes = set()
    with plain_channel(common.address) as channel:
        for method in ["Commit", "Commits", "Status"] * 25:
            data = bytearray(sound)
            for _ in range(chance.randint(1, 4)):
                data[chance.randrange(len(data))] = chance.randrange(256)
            codes.add(channel.unary_unary(f"/riffle.v1.Riffle/{method}").future(bytes(data), timeout=60).code())
    assert REFUSED in codes
    assert codes <= {grpc.StatusCode.OK, REFUSED, grpc.StatusCode.FAILED_PRECONDITION}


def test_absurd_acknowledgements_break_neither_status_nor_records(common, bystander):
    ack = pb.Request(ack=pb.Ack(step=2**64 - 1, spans=2**32 - 1, waited_seconds=float("nan")))
    write_recipes(common.folder, "endless", epoch="endless")
    request = open_request(recipe=pb.RecipeRef(name="endless"), job="absurd")
    with raw_read(common.address, request, pb.Request(start=pb.Start(span_steps=4)), later=[ack]):
        eventually(lambda: 2**64 - 1 in [job["step"] for job in status(common.address)["jobs"]])
        eventually(lambda: list((common.home / "state").rglob("absurd.record")))
        json.dumps(status(common.address), allow_nan=False)


def test_a_request_that_is_too_large_is_refused(common, bystander):
    with pytest.raises(riffle.RecipeError, match="too large"):
        ask(common.address, "Commits", pb.CommitsRequest(job="x" * MAX_REQUEST_BYTES), pb.CommitsReply)


def test_clients_that_stall_or_vanish_block_nobody(common, bystander):
    with contextlib.ExitStack() as stack:
        for rank in range(8):
            requests = open_request(job="stalled", rank=rank, world_size=8), pb.Request(start=pb.Start())
            next(stack.enter_context(raw_read(common.address, *requests)))
        with riffle.Stream("mix", 60, server=common.address) as stream:
            assert len(take(stream, 20)) == 1200
        assert job_in(status(common.address), "stalled")["open"]
    eventually(lambda: status(common.address)["server"]["consumers"] == 1)


def test_an_open_that_hangs_stalls_no_other_stream(common, bystander):
    write_rows(common.folder / "slow.jsonl", range(7))
    write_recipe(common.recipes / "slow.yaml", {"sources": [{"path": common.folder / "slow.jsonl"}]})
    with riffle.Stream("slow", 2, server=common.address) as stream:
        (state,) = _checkpoint.decode(stream.checkpoint()).phase.sources
    record = common.home / "state" / "snapshots" / f"{state.fingerprint.hex()}.record"
    content = record.read_bytes()
    record.unlink()
    os.mkfifo(record)  # the next scan of this source waits here
    with raw_read(common.address, open_request(recipe=pb.RecipeRef(name="slow"))) as call, record.open("wb"):
        record.unlink()
        record.write_bytes(content)
        assert next(call).HasField("progress")
        with riffle.Stream("mix", 60, server=common.address) as stream:
            assert len(take(stream, 20)) == 1200


@pytest.mark.parametrize("job", ["named", None])
@pytest.mark.parametrize("fate", ["edited", "broken", "removed"])
def test_a_late_rank_takes_its_jobs_recipe_and_a_new_job_the_file_as_it_is(common, job, fate):
    name = f"{fate}-{job}"
    path = write_recipes(common.folder, name) / f"{name}.yaml"
    options = {"server": common.address, "world_size": 2}
    with riffle.Stream(name, 2, rank=1, job="before", **options) as stream:
        expected = take(stream, 10)
    with riffle.Stream(name, 2, rank=0, job=job, **options):
        if fate == "edited":
            write_recipes(common.folder, name, seed=99)
        else:
            path.write_text("sources: [") if fate == "broken" else path.unlink()
        with riffle.Stream(name, 2, rank=1, job=job, **options) as late:
            assert take(late, 10) == expected
        if fate == "edited":
            with riffle.Stream(name, 2, rank=1, job="after", **options) as stream:
                assert take(stream, 10) != expected
        else:
            with pytest.raises(riffle.RecipeError, match=name):
                riffle.Stream(name, 2, rank=1, job="after", **options)


def test_a_late_rank_with_another_local_file_is_still_refused(common, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with riffle.Stream("mix", 2, server=common.address, job="local-copy"):
        (tmp_path / "mix.yaml").write_text("sources: [{path: elsewhere}]")
        with pytest.raises(riffle.RecipeError, match="differs from the server's"):
            riffle.Stream("mix.yaml", 2, server=common.address, job="local-copy")


def test_storage_credentials_reach_no_log_error_status_state_or_checkpoint(tmp_path, serve, s3):
    write_recipes(tmp_path)
    data, storage = s3.upload(tmp_path / "web"), s3.options | {"key": SPARE_KEY, "secret": SPARE_SECRET}
    host = s3.endpoint.removeprefix("http://")
    sources = {
        "good": {"path": data, "storage": storage},
        "missing": {"path": f"{data}-missing", "storage": storage},
        "signed": {"path": f"http://user:{SPARE_SECRET}@{host}/none/a.jsonl?signature={SPARE_SECRET}"},
    }
    for name, source in sources.items():
        write_recipe(tmp_path / "recipes" / f"{name}.yaml", {"sources": [source]})
    server, seen = serve(tmp_path / "recipes", env=s3.env), []
    with riffle.Stream("good", 2, server=server.address, job="run") as stream:
        take(stream, 2)
        stream.commit("a")
        seen += [str(_checkpoint.decode(stream.checkpoint())), json.dumps(status(server.address))]
    for name in ("missing", "signed"):
        with pytest.raises(riffle.RiffleError) as refusal:
            riffle.Stream(name, 2, server=server.address)
        seen.append(str(refusal.value))
    server.process.terminate()
    server.process.wait()
    seen += [f"{path} {path.read_bytes()}" for path in server.home.rglob("*") if path.is_file()]
    assert [text for text in seen if SPARE_KEY in text or SPARE_SECRET in text] == []
