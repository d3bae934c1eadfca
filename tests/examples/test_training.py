import json
import re
import shutil
import textwrap

import pytest

from tests.frameworks.processes import ROOT, run_python

EXAMPLES = ROOT / "examples" / "training"
# The step at which each is killed, the last that it has saved by then, and whether it can resume on one rank.
RUNS = {
    "pretrain_gpt.py": (13, 10, True),
    "finetune_t5.py": (6, 4, True),
    "accelerate_tiles.py": (5, 4, False),
    "lightning_tiles.py": (5, 3, False),
}
WITH_FRAMEWORKS = list(RUNS)[1:]
pytestmark = pytest.mark.timeout(450)


@pytest.fixture(scope="module")
def with_data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("training")
    shutil.copytree(EXAMPLES, folder, dirs_exist_ok=True, ignore=shutil.ignore_patterns("data", "runs"))
    run_python("make_data.py", cwd=folder)
    return folder


@pytest.fixture
def folder(with_data, tmp_path):
    return shutil.copytree(with_data, tmp_path / "training")


def steps_of(folder, run):
    """For each optimizer step, what each rank recorded."""
    ranks = [map(json.loads, log.read_text().splitlines()) for log in sorted(folder.glob(f"{run}.*.jsonl"))]
    return list(zip(*ranks, strict=True))


def global_batches(steps):
    return [sorted(sample for rank in step for sample in rank["samples"]) for step in steps]


@pytest.mark.parametrize(
    ("example", "launcher"),
    [
        ("pretrain_gpt.py", "torchrun"),
        *((example, "fork") for example in WITH_FRAMEWORKS),
        *(pytest.param(example, "torchrun", marks=pytest.mark.slow) for example in WITH_FRAMEWORKS),
    ],
)
def test_a_killed_run_resumes_with_the_same_samples_and_weights(folder, example, launcher):
    killed_at, saved_at, resumes_alone = RUNS[example]
    run_python("-m", "tests.frameworks.preempted", example, killed_at, launcher, cwd=folder)

    unbroken = steps_of(folder, "unbroken")
    assert len(unbroken) > killed_at
    assert all(left["samples"] != right["samples"] for left, right in unbroken)
    assert len({step[0]["weights"] for step in unbroken}) == len(unbroken)
    assert steps_of(folder, "killed") == unbroken[:killed_at]
    assert steps_of(folder, "resumed") == unbroken[saved_at:]
    if resumes_alone:
        assert global_batches(steps_of(folder, "alone")) == global_batches(unbroken[saved_at:])


def test_the_numpy_loop_learns_without_torch_and_has_nothing_left_to_do_when_run_again(folder):
    program = "import runpy, sys; sys.modules['torch'] = None; runpy.run_path('numpy_tiles.py', run_name='__main__')"
    errors = [float(line.split()[-1]) for line in run_python("-c", program, "run", cwd=folder).splitlines()]
    assert len(errors) == 3
    assert errors[-1] < errors[0]
    assert run_python("-c", program, "run", cwd=folder) == ""


def test_the_manual_quotes_the_examples():
    def lines(text):
        return "\n".join(line.strip() for line in textwrap.dedent(text).strip().splitlines())

    sources = [lines(path.read_text()) for path in EXAMPLES.glob("*.py")]
    quotes = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / "frameworks.md").read_text(), re.DOTALL)
    assert quotes
    assert [quote for quote in quotes if not any(lines(quote) in source for source in sources)] == []
