"""Accelerate keeps its settings for the life of a process, so each test runs in processes of its own."""

import importlib
import shutil
import sys
import tomllib
from unittest import mock

import numpy as np
import pytest
import torch
import transformers
from accelerate import Accelerator, DeepSpeedPlugin, ParallelismConfig, skip_first_batches

import riffle
from riffle._adapters.extras import OLDEST
from riffle.hf import Trainer, prepare
from riffle.torch import DataLoader, IterableDataset
from tests.frameworks.processes import ROOT, gathered, on_ranks, warnings
from tests.frameworks.rows import ids, unbroken


class Recorder(torch.nn.Module):
    """Its loss is the mean ID of the batch, plus its weight. The weight depends on how batches make up steps."""

    def __init__(self):
        super().__init__()
        self.weight, self.seen = torch.nn.Parameter(torch.ones(())), []

    def forward(self, id, return_loss=True):
        if not self.training:
            return {"loss": id.float().mean(), "id": id}
        self.seen.append(id.tolist())
        return {"loss": (self.weight - id.float().mean() * torch.rand(())) ** 2}


def trainer_for(folder, train=None, evaluation=None, kind=Trainer, **settings):
    transformers.set_seed(0)
    options = {name: settings.pop(name) for name in ("callbacks", "data_collator") if name in settings}
    defaults = {"use_cpu": True, "report_to": "none", "disable_tqdm": True, "learning_rate": 0.1, "max_grad_norm": 0}
    args = transformers.TrainingArguments(folder, **defaults | settings)
    return kind(Recorder(), args, train_dataset=train, eval_dataset=evaluation, **options)


def flat(steps):
    return [row for step in steps for row in step]


def test_the_trainer_neither_divides_nor_skips_again(rows, tmp_path):
    def run():
        first = trainer_for(tmp_path, riffle.Stream(recipe, 10), num_train_epochs=1, save_steps=20)
        first.train()
        torch.distributed.barrier()
        settings = {"num_train_epochs": 1, "dataloader_num_workers": 2, "save_strategy": "no"}
        second = trainer_for(tmp_path, riffle.Stream(recipe, 10), **settings)
        second.train(str(tmp_path / "checkpoint-20"))
        assert sorted(flat(gathered(flat(first.model.seen[:20] + second.model.seen)))) == list(range(1000))

    recipe = rows(1000)
    assert on_ranks(2, run) == 0


def test_accelerate_neither_divides_nor_skips_again(rows, tmp_path):
    def run():
        accelerator = Accelerator(cpu=True)
        seen = ids(prepare(accelerator, DataLoader(riffle.Stream(recipe, 10), num_workers=2)), 20)
        accelerator.save_state(tmp_path / "saved")
        accelerator.wait_for_everyone()
        accelerator = Accelerator(cpu=True)
        loader = accelerator.prepare(prepare(accelerator, riffle.Stream(recipe, 10)))
        accelerator.load_state(tmp_path / "saved")
        assert sorted(flat(gathered(flat(seen + ids(loader))))) == list(range(1000))

    recipe = rows(1000)
    assert on_ranks(2, run) == 0


@pytest.mark.parametrize(
    ("keys", "last"), [({}, "short"), ({}, "drop"), ({"epoch": "endless"}, "short")], ids=["short", "drop", "endless"]
)
def test_the_trainer_resumes_from_every_step_with_accumulation(rows, tmp_path, keys, last):
    def train(resume=None, **settings):
        data = riffle.Stream(recipe, 10, last=last), riffle.Stream(recipe, 50, evaluation=True)
        settings |= {"max_steps": 8, "gradient_accumulation_steps": 3, "eval_strategy": "steps", "eval_steps": 2}
        trainer = trainer_for(tmp_path, *data, **settings)
        trainer.train(resume)
        return trainer.model

    def run():
        whole = train(save_steps=1)
        assert whole.seen == unbroken(recipe, 10, len(whole.seen), last=last)
        lengths = []
        for step in range(1, 8):
            resumed = train(str(tmp_path / f"checkpoint-{step}"), save_strategy="no")
            lengths.append(len(resumed.seen))
            assert resumed.seen == whole.seen[-len(resumed.seen) :]
            assert resumed.weight == whole.weight
        assert lengths == sorted(set(lengths), reverse=True)

    recipe = rows(47, **keys)
    assert on_ranks(1, run) == 0


def test_a_checkpoint_made_within_a_step_leaves_out_its_batches(rows, tmp_path):
    class Preempted(transformers.TrainerCallback):
        def on_pre_optimizer_step(self, args, state, control, **_):
            if state.global_step == 2:
                self.trainer._save_checkpoint(self.trainer.model, None)  # as enable_jit_checkpoint does

    def run():
        settings = {"max_steps": 3, "gradient_accumulation_steps": 2, "save_strategy": "no"}
        Preempted.trainer = trainer_for(tmp_path, riffle.Stream(recipe, 10), callbacks=[Preempted], **settings)
        Preempted.trainer.train()
        resumed = trainer_for(tmp_path, riffle.Stream(recipe, 10), **settings)
        resumed.train(resume_from_checkpoint=True)
        assert resumed.model.seen == unbroken(recipe, 10, 6)[4:]

    recipe = rows(100)
    assert on_ranks(1, run) == 0


def test_fillers_count_in_no_metric(rows, tmp_path):
    def run():
        accelerator = Accelerator(cpu=True)
        for options in [{"batch_size": 5}, {"batch_size": 12}, {"batch_size": 4, "single_source": True}]:
            padded = riffle.Stream(recipe, evaluation=True, last="pad", **options)
            for stream in (padded, riffle.Stream(recipe, evaluation=True, **options)):
                tensors, objects = [], []
                for batch in prepare(accelerator, stream):
                    tensors += accelerator.gather_for_metrics(batch)["id"].tolist()
                    objects += accelerator.gather_for_metrics(batch["id"].tolist())
                assert tensors == objects == every
                output = trainer_for(tmp_path).predict(stream)
                assert output.predictions.tolist() == every
                assert output.metrics["test_loss"] == pytest.approx(sum(every) / len(every))

    recipe, every = rows(18, 13), [*range(18), *range(10_000, 10_013)]
    assert on_ranks(2, run) == 0


def test_accelerate_steps_at_the_end_of_an_epoch_without_reading_ahead(rows):
    def run():
        accelerator = Accelerator(cpu=True, gradient_accumulation_steps=3)
        loader, steps = prepare(accelerator, riffle.Stream(recipe, 10)), []
        for _ in range(2):
            for _ in loader:
                with accelerator.accumulate(Recorder()):
                    steps += [loader.stream.step] * accelerator.sync_gradients
        assert steps == [3, 5, 8, 10]

    recipe = rows(50)
    assert on_ranks(1, run) == 0


def test_a_collator_is_given_rows_and_a_second_train_starts_again(rows, tmp_path):
    def doubled(rows):
        return {"id": torch.tensor([2 * row["id"] for row in rows])}

    def run():
        trainer = trainer_for(tmp_path, riffle.Stream(recipe, 10), max_steps=2, data_collator=doubled)
        trainer.train()
        trainer.train()
        assert flat(trainer.model.seen) == [2 * row for row in flat(unbroken(recipe, 10, 2))] * 2

    recipe = rows(50)
    assert on_ranks(1, run) == 0


def test_set_ups_that_would_drop_or_repeat_samples_are_errors(rows, tmp_path):
    def run():
        accelerator, stream = Accelerator(cpu=True), riffle.Stream(recipe, 10)
        stock = torch.utils.data.DataLoader(IterableDataset(stream), batch_size=None, num_workers=1)
        for wrapped in [
            accelerator.prepare(DataLoader(stream)),
            accelerator.prepare(stock),
            skip_first_batches(prepare(accelerator, stream), 2),
        ]:
            with pytest.raises(riffle.RiffleError, match=r"riffle\.hf\.prepare"):
                next(iter(wrapped))
        with pytest.raises(riffle.RiffleError, match=r"riffle\.hf\.Trainer"):
            trainer_for(tmp_path, IterableDataset(stream), kind=transformers.Trainer).train()

        half = riffle.Stream(recipe, 10, rank=0, world_size=2)
        with pytest.raises(riffle.RecipeError, match="the stream is rank 0 of 2"):
            prepare(accelerator, half)
        with pytest.raises(riffle.RecipeError, match="the stream is rank 0 of 2"):
            trainer_for(tmp_path, half).train()
        with pytest.raises(riffle.RecipeError, match="evaluation=True"):
            trainer_for(tmp_path).evaluate(stream)
        with pytest.raises(riffle.RecipeError, match="auto_find_batch_size"):
            trainer_for(tmp_path, stream, auto_find_batch_size=True).train()

    recipe = rows(100)
    assert on_ranks(1, run) == 0


def test_a_checkpoint_whose_save_was_cut_off_is_named_and_deleting_it_lets_the_run_go_on(rows, tmp_path):
    def train(resume):
        trainer = trainer_for(tmp_path, riffle.Stream(recipe, 10), max_steps=2, save_steps=1)
        trainer.train(resume)
        return trainer.model.seen

    def run():
        whole, state = train(None), tmp_path / "checkpoint-2" / "trainer_state.json"
        for damage in (lambda: state.write_text(state.read_text()[:50]), state.unlink):
            damage()
            with pytest.raises(riffle.CheckpointError, match=r"checkpoint-2 is incomplete.*Delete"):
                train(True)
        with pytest.raises(FileNotFoundError):  # no advice to delete the whole run
            train(str(tmp_path))
        shutil.rmtree(state.parent)
        assert train(True) == whole[1:]

    recipe = rows(100)
    assert on_ranks(1, run) == 0


def test_a_checkpoint_without_the_place_is_an_error_unless_the_data_may_start_anew(rows, tmp_path):
    def run():
        trainer_for(tmp_path, [{"id": 1}] * 8, max_steps=1).train()
        with pytest.raises(riffle.CheckpointError, match="which samples were used"):
            trainer_for(tmp_path, riffle.Stream(recipe, 10), max_steps=2).train(True)
        trainer = trainer_for(tmp_path, riffle.Stream(recipe, 10), max_steps=2, ignore_data_skip=True)
        trainer.train(True)
        assert trainer.model.seen == unbroken(recipe, 10, 1)

        accelerator = Accelerator(cpu=True)
        accelerator.save_state(tmp_path / "saved")
        prepare(accelerator, riffle.Stream(recipe, 10))
        with pytest.raises(RuntimeError, match="custom checkpoints"):
            accelerator.load_state(tmp_path / "saved")

    recipe = rows(100)
    assert on_ranks(1, run) == 0


def test_fillers_among_the_samples_count_in_no_metric(rows, tmp_path):
    def run():
        accelerator, stream = Accelerator(cpu=True), riffle.Stream(recipe, 5, evaluation=True)
        riffle.Batch.valid = property(lambda batch: np.isin(batch["id"], kept))
        tensors, objects = [], []
        for batch in prepare(accelerator, stream):
            tensors += accelerator.gather_for_metrics(batch)["id"].tolist()
            objects += accelerator.gather_for_metrics(batch["id"].tolist())
        output = trainer_for(tmp_path).predict(stream)
        assert tensors == objects == output.predictions.tolist() == kept
        assert output.metrics["test_loss"] == pytest.approx(sum(kept) / len(kept))

    recipe, kept = rows(20), [1, 3, 4, 5, 9, 16, 17]
    assert on_ranks(2, run) == 0


def test_a_schedule_that_accelerate_would_hurry_gets_a_warning_whose_advice_works(rows):
    def rates(factor=1, **options):
        accelerator, loader = Accelerator(cpu=True, **options), DataLoader(riffle.Stream(recipe, 10))
        optimizer = torch.optim.SGD(Recorder().parameters(), lr=1)
        scheduler = transformers.get_linear_schedule_with_warmup(optimizer, 0, len(loader) * factor)
        loader = prepare(accelerator, loader)
        optimizer, scheduler = accelerator.prepare(optimizer, scheduler)
        for _ in loader:
            yield scheduler.get_last_lr()[0]
            optimizer.step()
            scheduler.step()

    def run():
        logged = warnings()
        assert list(rates(step_scheduler_with_optimizer=False)) == [1, 0.75, 0.5, 0.25]
        assert not logged
        assert list(rates()) == [1, 0.5, 0, 0]
        messages = flat(gathered([record.getMessage() for record in logged]))
        assert ["step_scheduler_with_optimizer=False" in message for message in messages] == [True]
        assert list(rates(factor=2)) == [1, 0.75, 0.5, 0.25]

    recipe = rows(80)
    assert on_ranks(2, run) == 0


def test_deepspeeds_settings_give_the_rank_and_take_the_batch_size(rows, tmp_path):
    """DeepSpeed itself needs a GPU. These are Accelerate's real settings for it, on an Accelerator without it."""

    def run():
        accelerator, trainer = Accelerator(cpu=True), trainer_for(tmp_path, riffle.Stream(recipe, 10))
        config = {"tensor_parallel": {"autotp_size": 2}, "train_micro_batch_size_per_gpu": "auto"}
        plugin = DeepSpeedPlugin(hf_ds_config=config | {"zero_optimization": {"stage": 1}})
        with mock.patch.object(Accelerator, "deepspeed_plugin", plugin):
            with pytest.raises(riffle.RecipeError, match="rank=0, world_size=1"):
                prepare(accelerator, riffle.Stream(recipe, 10))
            with pytest.raises(riffle.RecipeError, match="rank=0, world_size=1"):
                trainer.train()
            prepare(accelerator, stream := riffle.Stream(recipe, 10, rank=0, world_size=1))
        assert plugin.get_value("train_micro_batch_size_per_gpu") == 10

        with mock.patch.object(Accelerator, "parallelism_config", ParallelismConfig(sp_size=2)):
            for start in (trainer.train, lambda: prepare(accelerator, stream)):
                with pytest.raises(riffle.RecipeError, match="sequence parallelism"):
                    start()

    recipe = rows(100)
    assert on_ranks(2, run) == 0


@pytest.mark.parametrize(
    ("package", "old", "adapter", "name"),
    [
        ("transformers", "5.20.0", "riffle.hf", "Trainer"),
        ("accelerate", "1.9.0.dev0", "riffle.hf", "prepare"),
        ("lightning", "2.1.0", "riffle.lightning", "DataModule"),
    ],
)
def test_a_version_that_is_too_old_is_named_at_import(monkeypatch, package, old, adapter, name):
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    needed = f"{package}>={OLDEST[package]}"
    assert needed in extras["hf"] + extras["lightning"]
    monkeypatch.setattr(f"{package}.__version__", old)
    monkeypatch.delitem(sys.modules, adapter, raising=False)
    monkeypatch.setattr(riffle, "hf", riffle.hf)  # importing it again replaces this
    with pytest.raises(ImportError, match=f'found {old}: pip install "{needed}"'):
        getattr(importlib.import_module(adapter), name)
