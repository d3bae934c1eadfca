"""A state store that release 1.0 wrote. Every later release must read it, so never write these files again."""

import json
import os
import shutil
from pathlib import Path

import riffle
from tests.server.service.helpers import job_in, status, take

HERE = Path(__file__).parent


def test_the_commits_snapshots_and_places_of_release_1_0_can_be_read(tmp_path, serve):
    copy = shutil.copytree(HERE, tmp_path / "copy")
    (copy / "web" / "part-0.jsonl").write_text('{"id": "added since"}\n')
    os.utime(copy / "web" / "part-0.jsonl", (1, 1))  # first by name and by age, so only the snapshot can tell
    expected = json.loads((HERE / "expected.json").read_text())
    server = serve(copy / "mix.yaml", "--state", copy / "store")

    (consumer,) = job_in(status(server.address), "Golden run")["consumers"]
    assert (consumer["step"], consumer["place"]["sources"]) == (7, [{"name": "web", "pass": 1, "offset": 2}])
    with riffle.Stream("mix", 2, server=server.address, job="Golden run") as stream:
        commits = stream.commits()
        assert list(commits.items()) == list(expected["commits"].items())
        stream.restore(commits["step 3"])
        assert take(stream, 4) == expected["after step 3"]
