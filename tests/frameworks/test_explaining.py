"""`riffle explain` on what the Trainer saves. The model's own record of its batches is the reference."""

import json
from collections import defaultdict

import pytest
import transformers

import riffle
from tests.frameworks.processes import on_ranks
from tests.frameworks.test_hf import trainer_for
from tests.support.commands import json_lines, run_here
from tests.support.servers import write_recipe

pytestmark = pytest.mark.usefixtures("private_server")


class NotingSteps(transformers.TrainerCallback):
    def __init__(self, file):
        self.file, self.ids = file, {}

    def on_step_end(self, args, state, control, model, **_):
        self.ids[state.global_step], model.seen = [id for batch in model.seen for id in batch], []
        self.file.write_text(json.dumps(self.ids))


def explained(recipe, checkpoint, steps):
    found = defaultdict(list)
    for line in json_lines("explain", recipe, "--checkpoint", checkpoint, "--steps", steps, "--json"):
        found[str(line["optimizer_step"])].append(line["row"])
    return found


def test_optimizer_steps_are_found_across_epochs_and_a_change_of_accumulation(rows, tmp_path):
    def run():
        for name, accumulation, resume in (("first", 3, None), ("second", 2, str(tmp_path / "first" / "checkpoint-5"))):
            settings = {"gradient_accumulation_steps": accumulation, "max_steps": 12, "save_steps": 1}
            callbacks = [NotingSteps(tmp_path / f"{name}.json")]
            trainer_for(tmp_path / name, riffle.Stream(recipe, 5), callbacks=callbacks, **settings).train(resume)

    recipe = write_recipe(tmp_path / "mix.yaml", rows(53))  # 11 batches, so an epoch's last step has fewer
    assert on_ranks(1, run) == 0
    first, second = (json.loads((tmp_path / f"{name}.json").read_text()) for name in ("first", "second"))

    for step in (1, 4, 6, 12):
        assert explained(recipe, tmp_path / "first" / f"checkpoint-{step}", "1:13") == first
    for step in (6, 9):
        assert explained(recipe, tmp_path / "second" / f"checkpoint-{step}" / "trainer_state.json", "6:13") == second
    with pytest.raises(riffle.CheckpointError, match="from 6 on"):
        explained(recipe, tmp_path / "second" / "checkpoint-9", "5")
    with pytest.raises(riffle.CheckpointError, match="count from 1"):
        explained(recipe, tmp_path / "first" / "checkpoint-9", "0")
    with pytest.raises(riffle.CheckpointError, match=r"output folder.*first/checkpoint-12\."):
        explained(recipe, tmp_path / "first", "1")
    notes = run_here("explain", recipe, "--checkpoint", tmp_path / "first" / "checkpoint-9", "--steps", 2)[1]
    assert "Optimizer step 2 took the stream's steps 3 to 5." in notes

    state = json.loads((path := tmp_path / "first" / "checkpoint-6" / "trainer_state.json").read_text())
    for name in ("accumulation", "counted_since"):  # as release 1.0 saved it
        del state["stateful_callbacks"]["riffle"][name]
    path.write_text(json.dumps(state))
    assert explained(recipe, path, "1:13") == first

    path.write_text(json.dumps(state | {"stateful_callbacks": {}}))
    with pytest.raises(riffle.CheckpointError, match="holds no Riffle checkpoint"):
        explained(recipe, path, "1")
