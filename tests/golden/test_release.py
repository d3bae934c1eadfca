"""Release 1.0 itself, run from this repository's history: its checkpoints, its state folder and its client."""

import json
import tempfile

import pytest

import riffle
from tests.golden import cases
from tests.support.servers import ServerProcess

RECIPES = ["weights", "each_once", "hashed_split", "evaluation", "single_source_sizes", "concat_shifted", "best_fit"]
# Prints a digest of each batch and its checkpoint, for each recipe. It uses only what 1.0 offered.
PROGRAM = """
import hashlib, itertools, json, sys
import numpy as np

def read(stream, steps):
    found = []
    for batch in itertools.islice(itertools.chain.from_iterable(itertools.repeat(stream)), steps):
        columns = [[name, np.asarray(batch[name]).tolist()] for name in sorted(batch)]
        seen = [batch.step, batch.epoch, batch.source, batch.seed.tolist(), batch.valid.tolist(), columns]
        found.append([hashlib.sha256(json.dumps(seen).encode()).hexdigest(), batch.checkpoint])
    return found

def run(server, recipes):
    found = {}
    for name, arguments in recipes.items():
        with riffle.Stream(name, server=server, job=name, **arguments) as stream:
            found[name] = read(stream, 5)
            if name == "weights":
                stream.reweight({"a": 1, "c": 2})
            if not arguments.get("evaluation"):
                stream.commit("five")
            found[name] += read(stream, 30)
    return found
"""
MAIN = "print(json.dumps(run(sys.argv[1], json.loads(sys.argv[2]))))"
ARGUMENTS = {name: {"batch_size": 16} | cases.CASES[name][1] for name in RECIPES}


def digests(batches):
    return [digest for digest, _ in batches]


@pytest.fixture(scope="module")
def read():
    scope = {"riffle": riffle}
    exec(PROGRAM, scope)
    return scope["read"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("release")
    cases.write_data(folder)
    return folder


@pytest.fixture(scope="module")
def released(release, folder):
    """What 1.0 gave from its own server, whose state and cache it leaves in `home`."""
    with ServerProcess(folder, folder / "_home", env=release.env) as server:
        return json.loads(release.python(PROGRAM + MAIN, server.address, json.dumps(ARGUMENTS)))


@pytest.fixture(scope="module")
def upgraded(released, folder):
    with ServerProcess(folder, folder / "_home") as server:
        yield server.address


@pytest.mark.parametrize("name", RECIPES)
def test_its_checkpoints_resume_to_the_batches_that_it_gave(released, upgraded, read, name):
    for step in (6, 19):
        with riffle.Stream(name, server=upgraded, resume=released[name][step][1], **ARGUMENTS[name]) as stream:
            assert digests(read(stream, 12)) == digests(released[name][step + 1 : step + 13])


@pytest.mark.parametrize("name", [name for name in RECIPES if name != "evaluation"])
def test_its_commits_are_found_in_its_state_folder(released, upgraded, read, name):
    with riffle.Stream(name, server=upgraded, job=name, **ARGUMENTS[name]) as stream:
        stream.restore(stream.commits()["five"])
        assert digests(read(stream, 30)) == digests(released[name][5:])


@pytest.mark.parametrize("transport", ["tcp", "unix"])
def test_its_client_gets_the_same_batches_from_todays_server(release, released, folder, serve, transport):
    with tempfile.TemporaryDirectory() as sockets:
        server = serve(folder, listen="127.0.0.1:0" if transport == "tcp" else f"unix:{sockets}/s")
        found = json.loads(release.python(PROGRAM + MAIN, server.address, json.dumps(ARGUMENTS)))
    assert {name: digests(each) for name, each in found.items()} == {n: digests(e) for n, e in released.items()}
