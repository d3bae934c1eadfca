"""What stands in for a container's surroundings, so that the commands in deploy/ can run as they are written."""

import hashlib
import os
import re
import shutil
import subprocess
import sys
from itertools import chain, islice, repeat
from pathlib import Path

import riffle
from tests.deploy.isolation import ROOT, run
from tests.support.servers import write_recipe

DEPLOY = ROOT / "deploy"
BIN = Path(sys.executable).parent


def write_numbers(folder):
    (folder / "numbers").mkdir(parents=True)
    for shard in range(4):
        lines = (f'{{"number": {number}}}\n' for number in range(shard * 1000, (shard + 1) * 1000))
        (folder / "numbers" / f"{shard}.jsonl").write_text("".join(lines))
    return write_recipe(folder / "recipes" / "mix.yaml", {"sources": [{"path": folder / "numbers"}]})


def expected_model(recipe, steps, rank=0, world_size=1):
    """The digest that deploy/train.py must end with, from one unbroken stream of the private server."""
    model = ""
    with riffle.Stream(recipe, 8, rank=rank, world_size=world_size, server="local") as stream:
        for batch in islice(chain.from_iterable(repeat(stream)), steps):
            model = hashlib.sha256(f"{model}{batch.arrow.to_pylist()}".encode()).hexdigest()
    return model


def name_hosts(folder, addresses):
    """Replaces /etc/hosts within the mount namespace of an `isolated` test."""
    folder.mkdir(parents=True, exist_ok=True)
    lines = [f"{address} {name}\n" for name, address in {"localhost": "127.0.0.1", **addresses}.items()]
    (folder / "hosts").write_text("".join(lines))
    run("mount", "--bind", folder / "hosts", "/etc/hosts")


def under(root, text):
    """Moves the absolute paths in a command, flag or variable below `root`."""
    return re.sub(r"""(^|[ ="'])(/[a-z])""", lambda found: f"{found[1]}{root}{found[2]}", str(text))


def start(root, command, variables, program=None, **options):
    """Starts a command whose paths lie below `root`. It ends with the test's namespaces."""
    moved = {name: under(root, value) for name, value in variables.items()}
    environment = os.environ | {"PATH": f"{BIN}:{os.environ['PATH']}"} | moved
    arguments = ([program] if program else []) + [under(root, each) for each in command]
    return subprocess.Popen(arguments, env=environment, stdout=subprocess.PIPE, text=True, **options)


def wait_until_listening(server):
    assert server.stdout.readline().startswith("listening on "), "the server did not start"
    return server


def make_secrets(folder):
    """A copy of deploy/kubernetes, with its secrets made."""
    shutil.copytree(DEPLOY / "kubernetes", folder, ignore=shutil.ignore_patterns("secrets"))
    run(folder / "make-secrets.sh")
    return folder


def write_settings(root):
    """Fills /etc/riffle below `root`. Gives the recipe, and the server as a client on this machine must name it."""
    recipe, secrets = write_numbers(root / "etc/riffle"), make_secrets(root / "kubernetes") / "secrets"
    for name in ("tls/tls.crt", "tls/tls.key", "access/access.yaml"):
        (root / "etc/riffle" / name).parent.mkdir(exist_ok=True)
        shutil.copyfile(secrets / Path(name).name, root / "etc/riffle" / name)
    name_hosts(root, {"riffle": "127.0.0.1"})
    return recipe, riffle.Server("riffle", ca=secrets / "tls.crt", secret=(secrets / "secret").read_text())


def first_batches(recipe, server):
    with riffle.Stream(recipe, 8, server=server) as stream:
        return [batch.rows() for batch in islice(stream, 20)]
