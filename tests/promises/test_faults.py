"""A short fault run, and proof that the harness notices what it is there to notice."""

import os
import re
import shutil
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

from tests.promises.checkers import BrokenPromise
from tests.promises.faults import sandbox
from tests.promises.faults.history import Run, check_history
from tests.promises.faults.kinds import KINDS
from tests.promises.faults.schedule import make_schedule

ROOT = Path(__file__).resolve().parents[2]


def soak(*arguments, **env):
    command = [sys.executable, "-m", "tests.promises.soak", *map(str, arguments)]
    return subprocess.run(command, cwd=ROOT, env=os.environ | env, capture_output=True, text=True, timeout=850)


@pytest.mark.timeout(900)
def test_one_fault_of_each_kind_breaks_no_promise():
    possible = [name for name, kind in KINDS.items() if not (kind.needs_sandbox and sandbox.obstacle())]
    result = soak("--seed", 1, "--faults", len(possible))
    assert result.returncode == 0, result.stdout + result.stderr
    assert [name for name in KINDS if f" 1 {name}\n" in result.stdout] == possible


def test_a_seed_fixes_the_schedule_and_a_soak_has_dozens_of_each_kind():
    schedule = make_schedule(5, 1000, list(KINDS))
    assert schedule == make_schedule(5, 1000, list(KINDS)) != make_schedule(6, 1000, list(KINDS))
    counts = Counter(fault.kind for rounds in schedule.values() for faults in rounds for fault in faults)
    assert (counts.total(), counts.keys()) == (1000, KINDS.keys())
    assert min(counts.values()) >= 24


EXPECTED = [(position, "only", 100 + position) for position in range(8)]


def sound_history():
    """Two ranks take two steps and commit the first. One rank then resumes from there."""

    def batch(step, position, checkpoint):
        samples = [[position, *EXPECTED[position]]]
        return {"event": "batch", "step": step, "samples": samples, "valid": [True], "checkpoint": checkpoint}

    commit = [{"event": event, "label": "l", "checkpoint": "c1"} for event in ("committing", "committed")]
    first = [{"event": "resumed", "checkpoint": None}, batch(0, 0, "c1"), batch(1, 2, "c2"), *commit]
    again = [{"event": "commits", "commits": {"l": "c1"}}, {"event": "resumed", "checkpoint": "c1"}, batch(1, 2, "d2")]
    return [
        Run("first", {"world_size": 2, "batch_size": 1}, [first, [batch(0, 1, "c1"), batch(1, 3, "c2")]]),
        Run("again", {"world_size": 1, "batch_size": 1}, [again]),
    ]


@pytest.mark.parametrize(
    ("promise", "spoil"),
    [
        ("Exact resume", lambda first, again: first.ranks[1].pop(0)),
        ("Exact resume", lambda first, again: again.ranks[0].append(again.ranks[0][-1])),
        ("Exact resume", lambda first, again: first.ranks[1].reverse()),
        ("Exact resume", lambda first, again: again.ranks[0][1].update(checkpoint="c2")),
        ("Exact resume", lambda first, again: again.ranks[0][1].update(checkpoint="unheard of")),
        ("Elastic", lambda first, again: first.ranks[1][1].update(checkpoint="its own")),
        ("One order", lambda first, again: again.ranks[0][2].update(samples=[[2, 2, "only", 0]])),
        ("Durable commits", lambda first, again: again.ranks[0][0].update(commits={})),
        ("Durable commits", lambda first, again: again.ranks[0][0].update(commits={"l": "c2"})),
        ("Recovery", lambda first, again: again.ranks[0].append({"event": "error", "text": "Unavailable"})),
    ],
)
def test_a_spoilt_history_is_refused_by_name(promise, spoil):
    history = sound_history()
    assert check_history(history, EXPECTED, 8, {"only": 8}) == 5
    spoil(*history)
    with pytest.raises(BrokenPromise, match=f"^{promise} is broken"):
        check_history(history, EXPECTED, 8, {"only": 8})


def test_a_history_is_refused_if_a_banned_or_seen_row_came():
    with pytest.raises(BrokenPromise, match=r"^Exact resume is broken"):
        check_history(sound_history(), EXPECTED, 8, {"only": 8}, banned={3})
    with pytest.raises(BrokenPromise, match="holds a sample twice"):
        check_history(sound_history(), EXPECTED, 8, {"only": 8}, seen={"only": {3}})


# Each is added to the end of a module in a copy of the source. None does any harm until a fault comes.
SKIPS_A_STEP_AFTER_A_LOSS = """
_start = Connection.start
Connection.start = lambda self, skip, **options: _start(self, skip + (self._losses is not None), **options)
"""
FILLS_UP_A_SHORT_BODY = """
from botocore.response import StreamingBody
def _read(self, amt=None):
    data = b""
    with contextlib.suppress(Exception):
        while part := self._raw_stream.read(4096):
            data += part
    return data.ljust(int(self._content_length), bytes(1))
StreamingBody.read = _read
"""
ANSWERS_BEFORE_IT_WRITES = """
async def _add(self, *arguments, _add=Commits.add):
    _writes.append(asyncio.ensure_future(_add(self, *arguments)))
    return 0
Commits.add, _writes = _add, []
"""


@pytest.mark.slow
@pytest.mark.timeout(900)
@pytest.mark.parametrize(
    ("module", "bug", "kind", "verdict"),
    [
        (
            "client/riffle/_transport/connection.py",
            SKIPS_A_STEP_AFTER_A_LOSS,
            "cut_connection",
            "Exact resume is broken",
        ),
        (
            "server/riffle_server/storage/backends/s3_session.py",
            FILLS_UP_A_SHORT_BODY,
            "s3_short_body",
            "One order is broken",
        ),
        (
            "server/riffle_server/service/jobs/commits.py",
            ANSWERS_BEFORE_IT_WRITES,
            "kill_in_commit",
            "Durable commits is broken",
        ),
    ],
    ids=["client", "storage", "state"],
)
def test_a_planted_bug_is_caught_and_its_seed_is_printed(tmp_path, module, bug, kind, verdict):
    for package in ("client", "server"):
        shutil.copytree(ROOT / package, tmp_path / package)
    with (tmp_path / module).open("a") as file:
        file.write(bug)
    arguments = f"--seed 3 --faults 9 --kinds {kind}"
    result = soak(*arguments.split(), PYTHONPATH=f"{tmp_path}/client:{tmp_path}/server")
    print(result.stdout, result.stderr)
    shutil.rmtree(re.search(r"in (\S+)", result.stdout)[1], ignore_errors=True)
    assert result.returncode == 1
    assert re.search(verdict, result.stdout)
    assert f"To replay it: python -m tests.promises.soak {arguments}" in result.stdout
