"""No adapter trains on what a ban leaves. Each test forks, since Accelerate keeps its settings in a process."""

import itertools

import pytest
import torch
from accelerate import Accelerator

import riffle
from riffle.hf import Trainer, prepare
from riffle.lightning import DataModule
from riffle.torch import IterableDataset
from tests.cases.streams import write_jsonl
from tests.frameworks import test_hf, test_lightning, test_trainer_inputs
from tests.frameworks.documents import documents_of, llama, loss_alone, write_documents
from tests.frameworks.processes import on_ranks

pytestmark = [pytest.mark.usefixtures("private_server"), pytest.mark.filterwarnings("ignore")]
# In batches of 4: one of fillers alone before any other, two mixed ones, and then three of fillers alone.
BANNED = [0, 1, 2, 3, 5, 6, 8, *range(12, 24)]
KEPT = [[], [4, 7], [9, 10, 11], [], [], [], [24, 25, 26, 27], [28, 29]]


@pytest.fixture
def recipe(rows, tmp_path):
    ban = write_jsonl(tmp_path / "ban.jsonl", [{"source": "s0", "shard": "part-0.parquet", "row": n} for n in BANNED])
    return rows(30, shuffle=False, ban=str(ban))


def gradient_of(ids):
    """The loss is the weight times a sum in which every row shows, be it a filler."""
    return sum(id + 1000 for id in ids)


class Summing(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros((), dtype=torch.float64))

    def forward(self, id, return_loss=True):
        return {"loss": self.weight * gradient_of(id) if self.training else id.float().mean(), "id": id}


@pytest.mark.parametrize("world_size", [1, 2])
def test_the_trainer_learns_and_evaluates_only_samples(recipe, tmp_path, world_size):
    class Own(Trainer):
        def training_step(self, model, inputs, num_items_in_batch=None):
            self.accelerator.backward(loss := model(**inputs)["loss"])
            return loss.detach()

    def run():
        settings = {"optim": "sgd", "learning_rate": 1, "lr_scheduler_type": "constant", "save_strategy": "no"}
        for kind, last, workers in ((Trainer, "pad", 0), (Own, "short", 1)):
            data = IterableDataset(riffle.Stream(recipe, 4, last=last), lambda batch: {"id": batch.torch()["id"]})
            args = test_hf.trainer_for(tmp_path, num_train_epochs=1, dataloader_num_workers=workers, **settings).args
            (trainer := kind(Summing(), args, train_dataset=data)).train()
            assert -trainer.model.weight.item() * world_size == gradient_of(kept)
        output = Trainer(Summing(), args).predict(riffle.Stream(recipe, 4, evaluation=True))
        assert output.predictions.tolist() == kept
        assert output.metrics["test_loss"] == pytest.approx(sum(kept) / len(kept))

    kept = list(itertools.chain(*KEPT))
    assert on_ranks(world_size, run) == 0


def test_accelerate_takes_no_gradient_from_fillers(recipe):
    def run():
        accelerator, model, gradients = Accelerator(cpu=True), Summing(), []
        for batch in prepare(accelerator, riffle.Stream(recipe, 4)):
            model.zero_grad()
            accelerator.backward(model(**batch)["loss"])
            gradients.append(model.weight.grad.item())
        assert gradients == list(map(gradient_of, KEPT))

    assert on_ranks(1, run) == 0


def test_lightning_takes_no_gradient_from_fillers(recipe):
    class Model(test_lightning.lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model, self.gradients = Summing(), []

        def training_step(self, batch):
            return self.model(batch["id"])["loss"]

        def on_after_backward(self):
            self.gradients.append(self.model.weight.grad.item())

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0)

    test_lightning.trainer_with(max_epochs=1).fit(model := Model(), DataModule(recipe, 4))
    assert model.gradients == list(map(gradient_of, KEPT))


def test_a_causal_model_takes_no_loss_on_banned_documents(tmp_path):
    def run():
        for plain, banned, facts, shift in cases:
            model, steps = llama(), 2
            with riffle.Stream(plain, 3) as stream:
                documents = documents_of(itertools.islice(stream, steps), facts, shift)
            loss = test_trainer_inputs.first_loss(tmp_path, model, banned, gradient_accumulation_steps=steps)
            assert loss == pytest.approx(loss_alone(model, documents), rel=1e-5), banned
        write_jsonl(ban, [{"source": "documents.jsonl", "shard": "documents.jsonl", "row": 0, "rows": 23}])
        assert test_trainer_inputs.first_loss(tmp_path, model, banned | {"shuffle": False}) == 0
        assert not any(each.isnan().any() for each in model.parameters())

    ban, cases = tmp_path / "ban.jsonl", []
    write_jsonl(ban, [{"source": "documents.jsonl", "shard": "documents.jsonl", "row": row} for row in range(0, 24, 2)])
    for pack in ({}, {"method": "concat", "shift": True}, {"method": "best_fit"}):
        recipe, facts = write_documents(tmp_path, ["loss_mask"], **pack)
        kept = {token: fact for token, fact in facts.items() if fact[0] % 2}
        cases.append((recipe, recipe | {"ban": str(ban)}, kept, pack.get("shift")))
    assert on_ranks(1, run) == 0
