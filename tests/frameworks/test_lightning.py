import lightning
import pytest
import torch
from lightning.pytorch.callbacks import OnExceptionCheckpoint

import riffle
from riffle.lightning import DataModule
from riffle.torch import DataLoader
from tests.frameworks.processes import gathered, on_ranks
from tests.frameworks.rows import unbroken

pytestmark = pytest.mark.filterwarnings("ignore")


class Recorder(lightning.LightningModule):
    """Its weight depends on how batches make up steps."""

    def __init__(self, fails_at=None):
        super().__init__()
        self.weight, self.fails_at = torch.nn.Parameter(torch.ones(())), fails_at
        self.seen, self.validated, self.validated_after = [], [], []

    def training_step(self, batch):
        if len(self.seen) == self.fails_at:
            raise MemoryError
        self.seen.append(batch["id"].tolist())
        return (self.weight - batch["id"].float().mean()) ** 2

    def on_validation_start(self):
        self.validated_after.append(len(self.seen))
        self.validated = []

    def validation_step(self, batch):
        self.validated += batch["id"][batch["valid"]].tolist()

    def predict_step(self, batch):
        return batch["id"].tolist()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)


class SavesEverywhere(lightning.Callback):
    def __init__(self, folder):
        self.folder, self.saved = folder, []

    def save(self, trainer, model, *_):
        self.saved.append(self.folder / f"{len(self.saved)}-after-{len(model.seen)}.ckpt")
        trainer.save_checkpoint(self.saved[-1])

    on_train_batch_end = on_validation_end = on_train_epoch_end = save


def trainer_with(**settings):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    defaults = {"accelerator": "cpu", "enable_checkpointing": False, "num_sanity_val_steps": 0}
    return lightning.Trainer(**quiet | defaults | settings)


def fit(data, resume=None, model=None, **settings):
    model = model or Recorder()
    trainer_with(**settings).fit(model, datamodule=data, ckpt_path=resume)
    return model


def with_validation(rows, size, **keys):
    """The first `size` IDs are for training, and the next 11 for validation."""
    return rows(size + 11, splits=f"{size},11", **keys)


def test_a_fit_saved_after_seven_batches_goes_on_with_the_eighth(rows, tmp_path):
    class SavesOnce(lightning.Callback):
        def on_train_batch_end(self, trainer, *_):
            if trainer.global_step == 7:
                trainer.save_checkpoint(tmp_path / "saved.ckpt")

    recipe = with_validation(rows, 200)
    fit(DataModule(recipe, 10, num_workers=4), max_steps=9, callbacks=[SavesOnce()])
    model = fit(DataModule(recipe, 10, num_workers=4), tmp_path / "saved.ckpt", max_epochs=2)
    assert model.seen == unbroken(recipe, 10, 40)[7:]
    assert model.validated_after == [13, 33]
    assert model.validated == list(range(200, 211))


@pytest.mark.parametrize(
    ("keys", "options", "settings", "batches"),
    [
        ({}, {}, {"max_epochs": 3}, 15),
        ({}, {}, {"max_epochs": 2, "accumulate_grad_batches": 3, "val_check_interval": 2}, 10),
        ({}, {}, {"max_steps": 6, "accumulate_grad_batches": 2, "val_check_interval": 5}, 10),
        ({}, {"last": "drop"}, {"max_epochs": 3, "accumulate_grad_batches": 3}, 12),
        ({}, {}, {"max_epochs": 3, "limit_train_batches": 3, "reload_dataloaders_every_n_epochs": 1}, 9),
        ({"epoch": "endless"}, {}, {"max_steps": 4, "accumulate_grad_batches": 2, "val_check_interval": 3}, 8),
    ],
    ids=["epochs", "accumulation", "steps", "drop", "short epochs", "endless"],
)
def test_a_checkpoint_from_any_hook_resumes_to_the_same_weights(rows, tmp_path, keys, options, settings, batches):
    recipe, saver = with_validation(rows, 47, **keys), SavesEverywhere(tmp_path)
    whole = fit(DataModule(recipe, 10, **options), callbacks=[saver], **settings)
    assert whole.seen == unbroken(recipe, 10, batches, **options)
    for saved in saver.saved:
        resumed = fit(DataModule(recipe, 10, **options), saved, **settings)
        assert resumed.seen == whole.seen[batches - len(resumed.seen) :], saved.name
        assert resumed.weight == whole.weight, saved.name


class Measures(Recorder):
    def configure_optimizers(self):
        self.steps = self.trainer.estimated_stepping_batches
        return super().configure_optimizers()


class RestoresLate(lightning.pytorch.strategies.SingleDeviceStrategy):
    """As FSDP, DeepSpeed and ModelParallel do, which need GPUs."""

    restore_checkpoint_after_setup = True


@pytest.mark.parametrize("strategy", [lightning.pytorch.strategies.SingleDeviceStrategy, RestoresLate])
def test_a_model_that_measures_the_run_before_it_is_restored_resumes_exactly(rows, tmp_path, strategy):
    def run(resume=None, **settings):
        settings |= {"max_epochs": 2, "accumulate_grad_batches": 3, "strategy": strategy(), "limit_val_batches": 0}
        return fit(DataModule(recipe, 10), resume, Measures(), **settings)

    recipe, saver = rows(47), SavesEverywhere(tmp_path)
    whole = run(callbacks=[saver])
    for saved in saver.saved:
        resumed = run(saved)
        assert resumed.seen == whole.seen[10 - len(resumed.seen) :], saved.name
        assert (resumed.weight, resumed.steps) == (whole.weight, 4), saved.name

    trainer = trainer_with(max_epochs=1)
    trainer.fit(Recorder(), torch.utils.data.DataLoader([{"id": 1}]))
    trainer.save_checkpoint(tmp_path / "other.ckpt")
    with pytest.raises(riffle.CheckpointError, match="which samples were used"):
        run(tmp_path / "other.ckpt")


def test_a_checkpoint_made_on_an_exception_repeats_the_step_that_failed(rows, tmp_path):
    recipe, settings = with_validation(rows, 80), {"max_epochs": 1, "accumulate_grad_batches": 2}
    saving = {
        "enable_checkpointing": True,
        "callbacks": [OnExceptionCheckpoint(tmp_path)],
        "default_root_dir": tmp_path,
    }
    with pytest.raises(MemoryError):
        fit(DataModule(recipe, 10), model=Recorder(5), **saving, **settings)
    resumed = fit(DataModule(recipe, 10), tmp_path / "on_exception.ckpt", **settings)
    assert resumed.seen == unbroken(recipe, 10, 8)[4:]
    assert resumed.weight == fit(DataModule(recipe, 10), **settings).weight


def test_a_second_fit_goes_on_and_a_new_trainer_starts_again(rows):
    recipe, trainer, model = with_validation(rows, 30), trainer_with(max_epochs=1), Recorder()
    data = DataModule(recipe, 10)
    trainer.fit(model, datamodule=data)
    trainer.fit_loop.max_epochs = 2
    trainer.fit(model, datamodule=data)
    assert model.seen == unbroken(recipe, 10, 6)
    assert fit(data, max_epochs=1).seen == model.seen[:3]


def test_a_hook_can_reweight_an_endless_stream(rows):
    class Reweights(lightning.Callback):
        def on_train_batch_end(self, trainer, *_):
            if trainer.global_step == 2:
                trainer.datamodule.stream.reweight({"s0": 0, "s1": 1})

    data = DataModule(rows(100, 100, epoch="endless"), 10, num_workers=2)
    seen = fit(data, max_steps=4, limit_val_batches=0, callbacks=[Reweights()]).seen
    assert [min(batch) >= 10_000 for batch in seen] == [False, False, True, True]


def test_two_processes_share_the_samples_and_fillers_are_marked(rows):
    def run():
        model = fit(DataModule(recipe, 5), max_epochs=1, devices=2, strategy="ddp")
        assert model.seen == unbroken(recipe, 5, 4)
        assert sorted(row for rank in gathered(model.validated) for row in rank) == list(range(40, 51))

    recipe = with_validation(rows, 40)
    assert on_ranks(2, run) == 0


def test_an_evaluation_loader_serves_predict(rows):
    loader = DataModule(rows(7), 5).evaluation_loader("train")
    assert trainer_with().predict(Recorder(), loader) == [[0, 1, 2, 3, 4], [5, 6]]


def test_a_transform_that_returns_the_batch_itself_is_told_what_to_return(rows):
    with pytest.raises(TypeError, match=r"`batch.torch\(\)` or `dict\(batch\)`"):
        fit(DataModule(rows(7), 5, transform=lambda batch: batch), max_steps=1, limit_val_batches=0)


def test_set_ups_that_would_drop_or_repeat_samples_are_errors(rows, tmp_path):
    recipe, trainer = with_validation(rows, 30), trainer_with(max_epochs=1)
    with pytest.raises(riffle.RiffleError, match=r"riffle\.lightning\.DataModule"):
        trainer.fit(Recorder(), DataLoader(riffle.Stream(recipe, 10)))
    for loop in ("fit", "validate"):
        with pytest.raises(riffle.RiffleError, match=r"bare stream.*riffle\.lightning\.DataModule"):
            getattr(trainer_with(max_epochs=1), loop)(Recorder(), riffle.Stream(recipe, 10))
    with pytest.raises(riffle.RecipeError, match="sets `rank` itself"):
        DataModule(recipe, 10, rank=0)

    trainer = trainer_with(max_epochs=1)
    trainer.fit(Recorder(), torch.utils.data.DataLoader([{"id": 1}]))
    trainer.save_checkpoint(tmp_path / "other.ckpt")
    with pytest.raises(riffle.CheckpointError, match="which samples were used"):
        fit(DataModule(recipe, 10), tmp_path / "other.ckpt", max_epochs=2)
    start = riffle.Stream(recipe, 10).checkpoint()
    model = fit(DataModule(recipe, 10, resume=start), tmp_path / "other.ckpt", max_epochs=2)
    assert model.seen == unbroken(recipe, 10, 3)
