import asyncio
import json
import os
import shutil
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import riffle
from riffle._stream import commits as _commits
from riffle._wire import checkpoint as _checkpoint
from riffle.v1 import riffle_pb2 as pb
from riffle_server.service.jobs import pruning
from riffle_server.service.jobs.commits import Commits, read_commits
from riffle_server.service.state import Resources
from riffle_server.storage.state.store import Store
from tests.server.service.helpers import ask, take, write_recipes, write_rows
from tests.support.servers import write_recipe

DAY = 86_400


def commit_request(job, label, checkpoint, at=0):
    recipe = pb.RecipeRef(name="mix")
    return pb.CommitRequest(recipe=recipe, job=job, label=label, checkpoint=_checkpoint.decode(checkpoint), time=at)


def test_commits_come_oldest_first_and_a_label_committed_again_is_replaced(common):
    expected = {}
    with riffle.Stream("mix", 2, server=common.address, job="order") as stream:
        assert stream.commits() == {}
        for label in ["z", "step 10", "Z", "a/b", "z", '<é> "x"']:
            take(stream, 1)
            stream.commit(label)
            expected.pop(label, None)
            expected[label] = stream.checkpoint()
        assert list(stream.commits().items()) == list(expected.items())
    assert len(Store(str(common.home / "state")).list(("commits", "mix", "order"))) == len(expected)


def test_commits_belong_to_one_job_of_one_recipe(common):
    write_recipes(common.folder, "other")
    with riffle.Stream("mix", 2, server=common.address, job="own") as stream:
        stream.commit("a")
    for recipe, job, labels in [("mix.yaml", "own", ["a"]), ("mix", "own/a", []), ("other", "own", [])]:
        with riffle.Stream(recipe, 2, server=common.address, job=job) as stream:
            assert list(stream.commits()) == labels


def test_a_job_with_no_name_cannot_commit(common):
    with riffle.Stream("mix", 2, server=common.address) as stream:
        for call in (lambda: stream.commit("a"), stream.commits):
            with pytest.raises(riffle.RecipeError, match='job="NAME"'):
                call()


def test_a_write_that_arrives_late_does_not_undo_a_newer_commit(common):
    with riffle.Stream("mix", 2, server=common.address, job="late") as stream:
        delayed = commit_request("late", "latest", stream.checkpoint(), time.time_ns())
        take(stream, 3)
        stream.commit("latest")
        assert ask(common.address, "Commit", delayed, pb.CommitReply).outdated_by > delayed.time
        assert stream.commits() == {"latest": stream.checkpoint()}


def test_a_commit_replaces_one_from_a_machine_whose_clock_is_ahead(common):
    with riffle.Stream("mix", 2, server=common.address, job="clock") as stream:
        ahead = commit_request("clock", "latest", stream.checkpoint(), time.time_ns() + DAY * 10**9)
        ask(common.address, "Commit", ahead, pb.CommitReply)
        take(stream, 3)
        stream.commit("latest")
        assert stream.commits() == {"latest": stream.checkpoint()}


def test_all_ranks_commit_at_once_through_two_replicas_and_pass_over_a_paused_one(common, serve, monkeypatch):
    second = serve(common.recipes, "--state", common.home / "state")
    addresses = [common.address, second.address]

    def run(rank):
        with riffle.Stream("mix", 1, server=addresses[rank % 2], job="all", rank=rank, world_size=6) as stream:
            for step in range(4):
                take(stream, 1)
                stream.commit(f"step-{step + 1}")
                stream.commit(f"rank-{rank}")
                assert stream.commits()[f"step-{step + 1}"] == stream.checkpoint()

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(run, range(6)))
    with riffle.Stream("mix", 1, server=f"{second.address},{common.address}", job="all") as stream:
        steps = {label: _checkpoint.decode(text).step for label, text in stream.commits().items()}
        assert steps == {f"step-{n}": n for n in (1, 2, 3, 4)} | {f"rank-{n}": 4 for n in range(6)}
        monkeypatch.setattr(_commits, "_FIRST_DEADLINE_SECONDS", 0.5)
        second.process.send_signal(signal.SIGSTOP)
        stream.commit("after")
        assert list(stream.commits())[-1] == "after"
        second.kill()


def test_a_commit_resumes_on_its_own_files_though_its_snapshot_had_been_lost(tmp_path, serve):
    server = serve(write_recipes(tmp_path, "mix"))
    with riffle.Stream("mix", 2, server=server.address, job="run") as stream:
        take(stream, 3)
        shutil.rmtree(server.home / "state" / "snapshots")
        stream.commit("a")
        expected = take(stream, 30)
    server.kill()
    write_rows(tmp_path / "web" / "part-0.jsonl", range(100, 120))
    os.utime(tmp_path / "web" / "part-0.jsonl", (1, 1))  # first by name and by age, so only the snapshot can tell
    with riffle.Stream("mix", 2, server=server.start().address, job="run") as stream:
        stream.restore(stream.commits()["a"])
        assert take(stream, 30) == expected


@pytest.fixture
def committed(common, tmp_path):
    """A copy of the common server's snapshots, and a request to commit a checkpoint that needs two of them."""
    with riffle.Stream("mix", 2, server=common.address) as stream:
        request = commit_request("run", "a", stream.checkpoint())
    shutil.copytree(common.home / "state" / "snapshots", tmp_path / "state" / "snapshots")
    catalog = Resources(str(tmp_path / "state"), tmp_path / "cache").catalog()
    needed = {("snapshots", source.fingerprint.hex()) for source in request.checkpoint.phase.sources}

    def commit():
        async def add():
            return await Commits(catalog).add("mix", request, {})

        asyncio.run(add())

    return catalog.store, commit, needed


def test_a_commit_and_its_snapshots_are_synced_to_disk(committed, tmp_path, monkeypatch):
    store, commit, needed = committed
    synced, fsync = set(), os.fsync
    monkeypatch.setattr(os, "fsync", lambda descriptor: (synced.add(os.fstat(descriptor).st_ino), fsync(descriptor)))
    commit()
    keys = [*needed, *(record.key for record in store.list(("commits",)))]
    files = [Path(tmp_path, "state", *key).with_suffix(".record") for key in keys]
    assert len(files) == 3
    assert {path.stat().st_ino for file in files for path in (file, file.parent)} <= synced


def age(folder, days):
    for path in folder.rglob("*.record"):
        os.utime(path, (time.time() - days * DAY,) * 2)


def test_pruning_removes_old_records_but_no_commit_nor_a_snapshot_that_one_needs(committed, tmp_path):
    store, commit, needed = committed
    commit()
    for key in [("snapshots", "aa"), ("snapshots", "bb"), ("jobs", "mix", "run"), ("cache", "scan", "cc")]:
        store.put(key, b"")
    everything, commits = {each.key for each in store.list()}, {each.key for each in store.list(("commits",))}

    def left_after(days):
        age(tmp_path / "state", days)
        store.touch(("snapshots", "bb"))  # as an open job does
        pruning.prune(store)
        return {each.key for each in store.list()}

    assert left_after(29) == everything
    assert left_after(89) == everything - {("jobs", "mix", "run")}
    assert left_after(5000) == commits | needed | {("snapshots", "bb")}


def test_pruning_keeps_only_the_latest_job_records(tmp_path, monkeypatch):
    monkeypatch.setattr(pruning, "MOST_JOBS", 2)
    store = Store(str(tmp_path))
    for name, days in {"a": 1, "b": 3, "c": 2}.items():
        store.put(("jobs", name, "run"), b"")
        age(tmp_path / "jobs" / name, days)
    assert pruning.prune(store) == 1
    assert [each.key[1] for each in store.list()] == ["a", "c"]


def test_a_commit_that_lands_during_pruning_keeps_its_snapshots(committed, tmp_path, monkeypatch):
    store, commit, needed = committed
    age(tmp_path / "state", 100)
    pruner = Store(str(tmp_path / "state"))
    monkeypatch.setattr(pruner, "delete", lambda key: (commit(), store.delete(key)))
    pruning.prune(pruner)
    assert {each.key for each in store.list(("snapshots",))} == needed


def test_a_commit_that_cannot_be_read_is_an_error_and_stops_the_pruning_of_snapshots(committed, tmp_path):
    store, commit, needed = committed
    commit()
    age(tmp_path / "state", 100)
    (record,) = store.list(("commits",))
    store.put(record.key, json.dumps({"version": 2}).encode())
    with pytest.raises(riffle.DataError, match=r"format 2.*Upgrade"):
        read_commits(store, ("commits",))
    next((tmp_path / "state" / "commits").rglob("*.record")).write_bytes(b"scribbled")
    with pytest.raises(riffle.DataError, match="commits/mix/run/a/"):
        pruning.prune(store)
    assert all(map(store.has, needed))


@pytest.mark.parametrize("kind", ["file", "dict"])
def test_commits_on_the_private_server_outlast_an_edit_of_the_recipe(private_server, tmp_path, kind):
    write_rows(tmp_path / "web.jsonl", range(40))

    def opened(**settings):
        recipe = {"sources": [{"path": tmp_path / "web.jsonl"}], **settings}
        recipe = write_recipe(tmp_path / "mix.yaml", recipe) if kind == "file" else recipe
        return riffle.Stream(recipe, 2, job=f"edited-{kind}")

    with opened() as stream:
        take(stream, 3)
        stream.commit("a")
        expected = take(stream, 5)
    with opened(accept_changes=["weights"]) as stream:
        stream.restore(stream.commits()["a"])
        assert take(stream, 5) == expected
