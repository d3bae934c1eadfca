import json
import os
import shutil
from collections import Counter
from types import SimpleNamespace

import pytest

import riffle
from riffle.v1 import riffle_pb2 as pb
from riffle_server.service.jobs import places
from riffle_server.service.jobs.records import read_jobs
from riffle_server.storage.state.store import Store
from tests.server.service.helpers import SIZES, announced, eventually, get, job_in, status, take, write_recipes
from tests.support.servers import run_riffle


def places_after(ids):
    counts = Counter(each.partition("-")[0] for each in ids)
    return [{"name": name, "pass": counts[name] // size, "offset": counts[name] % size} for name, size in SIZES.items()]


def steps_of(job):
    return {(each["rank"], each["worker"]): each["step"] for each in job["consumers"]} if job else {}


def stored_steps(store, name):
    splits = read_jobs(store, lambda recipe: True, 1000).get(("mix", name), [])
    return {(each.rank, each.worker): each.step for split in splits for each in split.consumers}


@pytest.mark.parametrize("where", ["folder", "s3"])
def test_places_and_commits_survive_sigkill(where, tmp_path, serve, request, monkeypatch):
    state, env = str(tmp_path / "state"), {}
    if where == "s3":
        s3 = request.getfixturevalue("s3")
        state, env = s3.new_prefix(), s3.env
        for name, value in env.items():
            monkeypatch.setenv(name, value)
    server = serve(write_recipes(tmp_path, "mix"), "--state", state, env=env)
    with riffle.Stream("mix", 6, server=server.address) as whole:
        order = take(whole, 60)
    workers = {}
    for rank in range(2):
        with riffle.Stream("mix", 3, server=server.address, job="run", rank=rank, world_size=2) as stream:
            workers |= {(rank, worker): stream.for_worker(worker, 2) for worker in range(2)}
    for (rank, _), stream in workers.items():
        take(stream, 10 - rank)
    expected = {(0, 0): 19, (0, 1): 20, (1, 0): 17, (1, 1): 18}
    workers[1, 0].close()
    for consumer_id in [(1, 1), (0, 0), (0, 1)]:
        workers[consumer_id].commit("latest")
    eventually(lambda: stored_steps(Store(state), "run") == expected)
    server.kill()
    for stream in workers.values():
        stream.close()

    shutil.rmtree(server.home / "cache")
    job = job_in(json.loads(run_riffle("status", "--json", "--server", server.start().address).stdout), "run")
    assert steps_of(job) == expected
    assert not json.loads(run_riffle("status", "--json", "--stored", 0, "--server", server.address).stdout)["jobs"]
    for consumer in job["consumers"]:
        assert not consumer["connected"]
        assert consumer["place"]["sources"] == places_after(order[: 6 * consumer["step"]])
    with riffle.Stream("mix", 6, server=server.address, job="run") as stream:
        stream.restore(stream.commits()["latest"])
        assert take(stream, 40) == order[6 * 20 :]


def test_places_are_right_across_epochs_and_each_split_has_its_own(common):
    write_recipes(common.folder, "epochs", epoch=15, splits={"train": 1, "validation": 1}, split_by="range")
    options = {"server": common.address, "job": "epochs"}
    with riffle.Stream("epochs", 2, **options) as stream:
        ids = [each for steps in (8, 8, 3) for each in take(stream, steps)]
    with riffle.Stream("epochs", 2, split="validation", evaluation=True, **options) as stream:
        take(stream, 8)
    found = {job["split"]: job for job in status(common.address)["jobs"] if job["job"] == "epochs"}
    assert [(job["step"], job["epoch"]) for job in (found["train"], found["validation"])] == [(19, 2), (8, 0)]
    counts = Counter(each.partition("-")[0] for each in ids)
    assert [each["passes"] for each in found["train"]["sources"]] == [counts["web"] / 15, counts["code"] / 5]
    assert [each["passes"] for each in found["validation"]["sources"]] == [1, 1 / 5]


def test_looking_at_a_job_does_not_move_its_stored_place(common):
    store = Store(str(common.home / "state"))
    with riffle.Stream("mix", 2, server=common.address, job="looked-at") as stream:
        take(stream, 5)
    with riffle.Stream("mix", 2, server=common.address, job="looked-at") as stream:
        stream.batch_at(70)
        with riffle.Stream("mix", 2, server=common.address, job="written-later") as other:
            take(other, 1)
        eventually(lambda: stored_steps(store, "written-later") == {(0, 0): 1})
    assert steps_of(job_in(status(common.address), "looked-at")) == {(0, 0): 5}


def test_a_run_on_fewer_ranks_replaces_the_record_of_the_one_before(common):
    for rank, world_size, steps in [(0, 2, 4), (1, 2, 4), (0, 1, 2)]:
        with riffle.Stream("mix", 2, server=common.address, job="shrunk", rank=rank, world_size=world_size) as stream:
            take(stream, steps)
    assert steps_of(job_in(status(common.address), "shrunk")) == {(0, 0): 2}


def test_replicas_with_different_ranks_fill_one_record(common, serve):
    store = Store(str(common.home / "state"))
    for rank, server in enumerate([common, serve(common.recipes, "--state", common.home / "state")]):
        with riffle.Stream("mix", 2, server=server.address, job="apart", rank=rank, world_size=2) as stream:
            take(stream, 3)
        eventually(lambda rank=rank: stored_steps(store, "apart").get((rank, 0)) == 3)
    assert stored_steps(store, "apart") == {(0, 0): 3, (1, 0): 3}


def test_a_store_that_fails_or_hangs_stalls_no_stream(tmp_path, serve):
    server = serve(write_recipes(tmp_path, "mix"), "--metrics", "127.0.0.1:0")
    url, state = announced(server, "metrics"), server.home / "state"
    with riffle.Stream("mix", 2, server=server.address, job="run") as stream:
        for name in ("jobs", "commits"):
            (state / name).write_text("not a folder")
        take(stream, 3)
        with pytest.raises(riffle.Unavailable, match="state store"):
            stream.commit("a")
        eventually(lambda: "riffle_state_failures_total 0.0" not in get(f"{url}/metrics")[0])
        for name in ("jobs", "commits"):
            (state / name).unlink()
        eventually(lambda: stored_steps(Store(str(state)), "run") == {(0, 0): 3})

        record = state / "jobs" / "mix" / "run.record"
        record.unlink()
        os.mkfifo(record)  # reading it waits for a writer
        take(stream, 1)
        stream.commit("a")
        with record.open("wb"):  # returns once the server is reading, and keeps it waiting
            assert len(take(stream, 600)) == 1200
            assert job_in(status(server.address, stored_jobs=0), "run")["step"] > 4


def test_a_record_stays_small_with_1024_consumers_at_different_steps_of_1000_sources():
    worked_out = []

    def entry(rank):
        def place():
            worked_out.append(rank)
            return pb.Place(step=rank, drawn=[10**12] * 1000)

        return SimpleNamespace(status=pb.ConsumerStatus(rank=rank, step=rank), place_step=rank, place=place)

    job = pb.JobStatus(sources=[pb.SourceStatus(name=f"source-{number}") for number in range(1000)])
    places._add_consumers(job, [entry(rank) for rank in range(1024)])
    assert job.ByteSize() < 300_000
    assert (len(worked_out), worked_out[0], worked_out[-1]) == (32, 0, 1023)
    assert [job.places[each.place].step for each in job.consumers] == [
        max(step for step in worked_out if step <= rank) for rank in range(1024)
    ]
