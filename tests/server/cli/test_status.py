import json
import signal
import socket
import subprocess

import pytest
from click.testing import CliRunner

import riffle
from riffle_server.cli.status import status
from tests.server.service import helpers
from tests.server.service.helpers import take, write_recipes
from tests.support.servers import RIFFLE, ServerProcess

NAME = "run\n\x1b[2Jforged"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("status")
    with ServerProcess(write_recipes(folder, "mix"), folder / "home") as server:
        for rank, steps in enumerate([12, 9]):
            with riffle.Stream("mix", 2, server=server.address, job=NAME, rank=rank, world_size=2) as stream:
                take(stream, steps)
        helpers.eventually(lambda: not helpers.status(server.address)["server"]["consumers"])
        yield server


def test_status_shows_each_ranks_step_and_lag_and_names_as_text(server):
    output = CliRunner().invoke(status, ["--server", server.address], catch_exceptions=False).output
    lines = output.splitlines()
    start = lines.index(r"run\n\x1b[2Jforged (mix, train): closed, at step 12")
    assert [line.split()[:4] for line in lines[start + 2 : start + 4]] == [["0", "1", "12", "0"], ["1", "1", "9", "3"]]
    assert [line.split()[::2] for line in lines[start + 5 :]] == [["web", "60.0%"], ["code", "40.0%"]]


def test_watching_prints_a_line_of_json_each_time_and_ends_quietly(server, monkeypatch):
    monkeypatch.setenv("RIFFLE_SERVER", server.address)
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen([RIFFLE, "status", "--json", "--watch"], text=True, **pipes) as watcher:
        try:
            reports = [json.loads(watcher.stdout.readline()) for _ in range(2)]
            watcher.send_signal(signal.SIGINT)
            assert (watcher.wait(60), watcher.stderr.read()) == (0, "")
        finally:
            watcher.kill()
    assert [report["jobs"][0]["job"] for report in reports] == [NAME, NAME]
    assert reports[0]["server"]["uptime_seconds"] < reports[1]["server"]["uptime_seconds"]


def test_a_server_that_is_away_is_named_or_passed_over(server):
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))  # ours, and not listening
        away = f"127.0.0.1:{held.getsockname()[1]}"
        error = CliRunner().invoke(status, ["--server", away]).exception
        assert isinstance(error, riffle.Unavailable)
        assert away in str(error)
        assert CliRunner().invoke(status, ["--server", f"{away},{server.address}"]).exit_code == 0


def test_a_loop_that_stands_still_is_shown_where_it_stands(server):
    def steps():
        return [job["step"] for job in helpers.status(server.address)["jobs"] if job["job"] == "paused"]

    with riffle.Stream("mix", 2, server=server.address, job="paused") as stream:
        take(stream, 7)
        helpers.eventually(lambda: steps() == [7])
