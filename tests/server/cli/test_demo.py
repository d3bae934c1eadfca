import os
import re
import signal
import subprocess

import psutil
import pytest

from riffle_server.cli import demo
from tests.support.commands import numbered_source, run_here, write_rows
from tests.support.servers import RIFFLE, run_riffle, write_recipe


def counts(output):
    return [int(re.search(rf"samples {what} +(\d+)", output)[1]) for what in ("lost", "repeated", "out of place")]


@pytest.fixture
def home(tmp_path):
    """An environment in which whatever a demo leaves behind lands in `home`."""
    (tmp_path / "home").mkdir()
    places = ("HOME", "TMPDIR", "XDG_CACHE_HOME", "XDG_STATE_HOME", "XDG_RUNTIME_DIR")
    return tmp_path / "home", os.environ | dict.fromkeys(places, str(tmp_path / "home"))


@pytest.fixture
def own_signals():
    handlers = {number: signal.getsignal(number) for number in (signal.SIGTERM, signal.SIGHUP)}
    yield
    for number, handler in handlers.items():
        signal.signal(number, handler)


def test_the_demo_resumes_exactly_and_leaves_nothing_behind(home):
    folder, env = home
    result = run_riffle("demo", env=env | {"RIFFLE_SERVER": "unix:/nowhere", "RANK": "7"}, cwd=folder)

    assert (result.returncode, result.stderr) == (0, "")
    assert counts(result.stdout) == [0, 0, 0]
    assert re.search(r"web +60.0% +60.0% +12,000", result.stdout)
    assert list(folder.iterdir()) == []


def test_ctrl_c_leaves_no_process_and_no_file(home):
    folder, env = home
    with subprocess.Popen([RIFFLE, "demo"], stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, env=env) as run:
        next(line for line in run.stdout if "1. Serve" in line)
        children = psutil.Process(run.pid).children()
        run.send_signal(signal.SIGINT)
        assert "Traceback" not in run.stderr.read()

    assert run.returncode != 0
    assert children
    assert not any(child.is_running() for child in children)
    assert not [each for each in psutil.process_iter(["cwd"]) if str(folder) in (each.info["cwd"] or "")]
    assert list(folder.iterdir()) == []


def test_a_path_to_fewer_rows_than_ranks_will_do(tmp_path):
    write_rows(tmp_path / "my data" / "é.jsonl", [{"n": 1}, {"n": 2.5}, {"n": None}])
    result = run_riffle("demo", "my data", cwd=tmp_path)

    assert (result.returncode, counts(result.stdout)) == (0, [0, 0, 0])


def test_a_resume_that_starts_afresh_fails_the_demo(tmp_path, monkeypatch, own_signals):
    recipe = write_recipe(
        tmp_path / "my.mix.yaml", {"epoch": "endless", "sources": [numbered_source(tmp_path, "a", 99)]}
    )
    train = demo.Processes.train
    monkeypatch.setattr(demo.Processes, "train", lambda *given, resume=None, **others: train(*given, **others))

    with pytest.raises(SystemExit) as ending:
        run_here("demo", recipe)
    assert ending.value.code == 1


@pytest.mark.parametrize(
    ("interrupted", "expected"),
    [("abcd", (0, 0, 0)), ("abd", (1, 0, 2)), ("abbc", (1, 1, 2)), ("abdc", (0, 0, 2))],
)
def test_differences_are_counted_by_kind(interrupted, expected):
    assert demo.Differences.between("abcd", interrupted) == expected
