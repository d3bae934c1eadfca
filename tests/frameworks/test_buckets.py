"""The adapters under `buckets`, where batches differ in size. Each test forks, since Accelerate keeps its settings."""

import pytest
import torch
from accelerate import Accelerator

import riffle
from riffle.hf import prepare
from riffle.lightning import DataModule
from riffle.torch import DataLoader
from riffle.trl import DPOTrainer, SFTTrainer
from tests.cases.streams import recipe_of, write_parquet
from tests.frameworks import test_hf, test_lightning, test_trainer_inputs, test_trl
from tests.frameworks.documents import llama, write_documents
from tests.frameworks.processes import gathered, on_ranks
from tests.frameworks.rows import ids, unbroken

pytestmark = [pytest.mark.usefixtures("private_server"), pytest.mark.filterwarnings("ignore")]
ROWS, BATCH_SIZE = 61, 4096


@pytest.fixture
def recipe(tmp_path):
    file = write_parquet(tmp_path / "a.parquet", {"id": range(ROWS), "length": [1 + n % 9 for n in range(ROWS)]})
    return recipe_of(file, {"columns": ["id"]}, buckets={"by": "length", "budget": 18, "edges": [2, 5]})


def test_a_loader_with_workers_resumes_into_the_next_epoch(recipe):
    first = DataLoader(riffle.Stream(recipe, BATCH_SIZE), num_workers=2)
    seen = ids(first, 5)
    second = DataLoader(riffle.Stream(recipe, BATCH_SIZE), num_workers=1)
    second.load_state_dict(first.state_dict())
    seen += ids(second) + ids(second)
    assert seen == unbroken(recipe, BATCH_SIZE, 2 * len(second))
    assert {2, 3, 9} <= set(map(len, seen))


def test_the_trainer_resumes_to_the_same_weights_and_predicts_each_row_once(recipe, tmp_path):
    def run():
        settings = {"num_train_epochs": 2, "gradient_accumulation_steps": 2, "save_steps": 3}
        whole, resumed = (test_hf.trainer_for(tmp_path, riffle.Stream(recipe, BATCH_SIZE), **settings) for _ in "ab")
        whole.train()
        torch.distributed.barrier()
        resumed.train(str(tmp_path / "checkpoint-3"))
        assert resumed.model.seen == whole.model.seen[6:]
        assert all(map(torch.equal, whole.model.parameters(), resumed.model.parameters()))
        assert sorted(test_hf.flat(gathered(test_hf.flat(whole.model.seen)))) == sorted([*range(ROWS)] * 2)
        output = whole.predict(riffle.Stream(recipe, BATCH_SIZE, evaluation=True))
        assert sorted(output.predictions.tolist()) == list(range(ROWS))

    assert on_ranks(2, run) == 0


def test_accelerate_gathers_each_row_once_and_pads_none_to_the_batch_size(recipe):
    def run():
        accelerator, found, sizes = Accelerator(cpu=True), [], []
        gather = accelerator.gather
        accelerator.gather = lambda tensor: sizes.append(len(tensor)) or gather(tensor)
        for batch in prepare(accelerator, riffle.Stream(recipe, BATCH_SIZE, evaluation=True)):
            found += accelerator.gather_for_metrics(batch["id"]).tolist()
        assert (sorted(found), max(sizes)) == (list(range(ROWS)), 7)

    assert on_ranks(2, run) == 0


def test_lightning_resumes_to_the_same_weights(recipe, tmp_path):
    saver, settings = test_lightning.SavesEverywhere(tmp_path), {"max_epochs": 2, "limit_val_batches": 0}
    whole = test_lightning.fit(DataModule(recipe, BATCH_SIZE), callbacks=[saver], **settings)
    assert sorted(test_hf.flat(whole.seen)) == sorted([*range(ROWS)] * 2)
    resumed = test_lightning.fit(DataModule(recipe, BATCH_SIZE), saver.saved[6], **settings)
    assert (resumed.seen, resumed.weight) == (whole.seen[7:], whole.weight)


@pytest.mark.parametrize("stored", [(), ("labels", "loss_mask")])
def test_a_causal_model_needs_no_collator_and_has_the_loss_of_its_documents_one_by_one(tmp_path, stored):
    def run():
        model = llama()
        loss = test_trainer_inputs.first_loss(tmp_path, model, recipe, gradient_accumulation_steps=3)
        assert loss == test_trainer_inputs.right(model, recipe, facts, steps=3)

    recipe, facts = write_documents(tmp_path, stored)
    recipe["buckets"] = {"by": "input_ids", "budget": 24, "edges": [3, 9]}
    assert on_ranks(1, run) == 0


@pytest.mark.parametrize("kind", [pytest.param(SFTTrainer, marks=pytest.mark.slow), DPOTrainer])
def test_trl_keeps_within_the_budget_and_resumes_to_the_same_weights(tmp_path, kind):
    def run():
        settings, shapes = {"max_steps": 8, "save_strategy": "steps", "save_steps": 3}, []
        whole, resumed = (test_trl.trainer(kind, tmp_path, riffle.Stream(recipe, BATCH_SIZE), **settings) for _ in "ab")
        whole.model.get_input_embeddings().register_forward_pre_hook(lambda _, given: shapes.append(given[0].shape))
        whole.train()
        torch.distributed.barrier()
        resumed.train(str(tmp_path / "checkpoint-3"))
        assert all(map(torch.equal, whole.model.parameters(), resumed.model.parameters()))
        assert max(map(torch.Size.numel, shapes)) <= 48 * len(by) and len({rows for rows, _ in shapes}) > 1

    rows, by = test_trl.pairs(60), ["chosen_input_ids", "rejected_input_ids"]
    if kind is SFTTrainer:
        rows, by = test_trl.conversations(60), ["input_ids"]
    recipe = test_trl.recipe_of(tmp_path, rows, buckets={"by": by, "budget": 48, "edges": [12, 16]})
    assert on_ranks(2, run) == 0
