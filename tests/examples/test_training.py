import json
import re
import runpy
import shutil
import textwrap

import pytest
import torch

import riffle
from tests.frameworks.processes import ROOT, on_ranks, run_python

EXAMPLES = ROOT / "examples" / "training"
# The step at which each is killed, the last that it has saved by then, and whether it can resume on one rank.
RUNS = {
    "pretrain_gpt.py": (13, 10, True),
    "finetune_t5.py": (6, 4, True),
    "accelerate_tiles.py": (5, 4, False),
    "lightning_tiles.py": (5, 3, False),
    "sft_chat.py": (7, 4, False),
    "dpo_pairs.py": (7, 4, False),
}
WITH_FRAMEWORKS, WITH_TRL = list(RUNS)[1:4], list(RUNS)[4:]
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
        *(pytest.param(example, "torchrun", marks=pytest.mark.slow) for example in WITH_FRAMEWORKS + WITH_TRL),
    ],
)
def test_a_killed_run_resumes_with_the_same_samples_and_weights(folder, example, launcher):
    killed_at, saved_at, resumes_alone = RUNS[example]
    if example in WITH_TRL:
        run_python("make_chat_data.py", cwd=folder)
    run_python("-m", "tests.frameworks.preempted", example, killed_at, launcher, cwd=folder)

    unbroken = steps_of(folder, "unbroken")
    assert len(unbroken) > killed_at
    assert all(left["samples"] != right["samples"] for left, right in unbroken)
    assert len({step[0]["weights"] for step in unbroken}) == len(unbroken)
    assert steps_of(folder, "killed") == unbroken[:killed_at]
    assert steps_of(folder, "resumed") == unbroken[saved_at:]
    if resumes_alone:
        assert global_batches(steps_of(folder, "alone")) == global_batches(unbroken[saved_at:])


def test_the_gpt_has_the_loss_of_its_documents_one_by_one(folder, private_server):
    example = runpy.run_path(folder / "pretrain_gpt.py")
    model, losses = example["GPT"](), []
    with riffle.Stream(folder / "tokens.yaml", 8) as stream:
        batch = next(iter(stream)).torch()
    for tokens, labels, segments in zip(batch["input_ids"], batch["labels"], batch["segment_ids"], strict=True):
        for segment in range(1, segments.max() + 1):
            own = tokens[segments == segment][None]
            logits = model(own, torch.arange(own.shape[1])[None], torch.ones_like(own))[0].log_softmax(-1)
            targets = [*own[0, 1:], *labels[segments == segment][-1:][own[0, -1:] != 0]]  # 0 closes a document
            losses += [-logits[index, target] for index, target in enumerate(targets)]
    assert batch["segment_ids"].max() > 1
    assert example["loss_of"](model, batch).item() == pytest.approx(torch.stack(losses).mean().item(), rel=1e-6)


def test_the_llama_learns_from_the_packed_stream(folder, monkeypatch, private_server):
    monkeypatch.chdir(folder)
    assert on_ranks(1, runpy.run_path("pretrain_llama.py")["main"], folder / "run") == 0
    history = json.loads((folder / "run" / "checkpoint-20" / "trainer_state.json").read_text())["log_history"]
    assert history[-1]["loss"] < history[0]["loss"] - 0.1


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
