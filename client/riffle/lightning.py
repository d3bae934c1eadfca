"""Lightning: a data module whose place is saved in the Trainer's checkpoints."""

from __future__ import annotations

import inspect
from collections.abc import Iterator, Mapping
from typing import Any

from riffle._adapters.extras import check_version as _check_version
from riffle._adapters.extras import extra

with extra("riffle.lightning", "lightning"):
    import torch

    _check_version("riffle.lightning", "lightning")
    from lightning.pytorch import Callback, LightningDataModule

from riffle._adapters.continuous import ContinuousLoader
from riffle._adapters.fillers import WithoutFillers
from riffle._adapters.workers import Transform
from riffle._batch.batch import Batch
from riffle._stream.stream import Stream
from riffle._wire.errors import CheckpointError, RecipeError, RiffleError
from riffle._wire.recipe import RecipeArgument
from riffle.torch import DataLoader

__all__ = ["DataModule"]

_STREAM_OPTIONS = inspect.signature(Stream).parameters.keys()
_TRAINING_OPTIONS = {"split", "resume", "job", "last"}


class DataModule(LightningDataModule):
    """Trains on `recipe`, and evaluates on its splits `validation` and `test`.

    `options` are those of riffle.Stream and riffle.torch.DataLoader. The streams are opened once the Trainer has
    started its processes, with its ranks.
    """

    def __init__(
        self,
        recipe: RecipeArgument,
        batch_size: int | Mapping[str, int],
        transform: Transform | None = None,
        **options: Any,
    ) -> None:
        super().__init__()
        if refused := options.keys() & {"rank", "world_size", "evaluation"}:
            raise RecipeError(f"riffle.lightning.DataModule sets `{min(refused)}` itself. Leave it out.")
        self._transform = transform or _tensors_and_valid
        self._stream_options = {"recipe": recipe, "batch_size": batch_size}
        self._stream_options |= {name: options.pop(name) for name in options.keys() & _STREAM_OPTIONS}
        self._loader_options = options
        self._training: _TrainingLoader | None = None
        self._evaluations: dict[str, DataLoader] = {}
        self._loaded: dict[str, Any] = {}  # from the checkpoint that is being resumed
        self._left_at: dict[str, Any] = {}  # by the last `fit`

    @property
    def stream(self) -> Stream:
        """The training stream, for `reweight` and the like."""
        if self._training is None:
            raise RiffleError("the training stream is open only while the Trainer fits. Use it from a hook.")
        return self._training.loader.stream

    def train_dataloader(self) -> Any:
        trainer: Any = self.trainer
        if self._training is None:
            is_second_fit = trainer is not None and trainer.global_step and trainer.ckpt_path is None
            state = self._loaded or (self._left_at if is_second_fit else {})
            options = self._stream_options | ({"resume": state["checkpoint"]} if state else {})
            self._training = _TrainingLoader(self._loader(options, WithoutFillers(self._transform, True)), trainer)
            if state:
                self._training.resume(state)
        if trainer is not None:
            others = [each for each in trainer.callbacks if not isinstance(each, _Hooks)]
            trainer.callbacks = [_Hooks(self), *others]
        return self._training

    def val_dataloader(self) -> Any:
        return self.evaluation_loader("validation")

    def test_dataloader(self) -> Any:
        return self.evaluation_loader("test")

    def evaluation_loader(self, split: str) -> Any:
        """Every sample of a split once, in each loop."""
        if split not in self._evaluations:
            options = {name: value for name, value in self._stream_options.items() if name not in _TRAINING_OPTIONS}
            self._evaluations[split] = self._loader(options | {"split": split, "evaluation": True}, self._transform)
        return _Unwrapped(self._evaluations[split])

    def state_dict(self) -> dict[str, Any]:
        return (self._loaded or self._left_at) if self._training is None else self._training.state()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._loaded = state_dict
        if self._training is not None and self._training._trainer is self.trainer:
            # Lightning holds the loader already: sharded strategies restore after `configure_optimizers`, which may
            # have asked for the length of an epoch. It will not measure that again.
            self._training.loader.load_state_dict(state_dict)
        else:
            self._close_training()  # that of a `fit` that raised

    def on_exception(self, exception: BaseException) -> None:
        self.teardown("fit")

    def teardown(self, stage: str) -> None:
        self._close_training()
        for loader in self._evaluations.values():
            loader.stream.close()
        self._evaluations, self._loaded = {}, {}

    def _close_training(self) -> None:
        if self._training is not None:
            self._left_at = self._training.state()
            self._training.loader.stream.close()
            self._training = None

    def _after_restoring(self, trainer: Any) -> None:
        if self._training is None:
            return
        if self._loaded:
            self._training.take_back_unlearnt(self._loaded)
        elif trainer.ckpt_path is not None and trainer.global_step and self._stream_options.get("resume") is None:
            raise CheckpointError(
                f"{trainer.ckpt_path} was not saved with a data module called {type(self).__qualname__}, so it does "
                "not say which samples were used. To go on from a place of your choice, pass `resume`."
            )

    def _loader(self, options: dict[str, Any], transform: Transform) -> DataLoader:
        if self.trainer is not None:
            ranks = self.trainer.distributed_sampler_kwargs or {"rank": 0, "num_replicas": 1}
            options = options | {"rank": ranks["rank"], "world_size": ranks["num_replicas"]}
        return DataLoader(Stream(**options), transform, **self._loader_options)


class _Hooks(Callback):
    """A data module has no hook that comes after the Trainer has restored its counts, or before a backward pass."""

    def __init__(self, data: DataModule) -> None:
        self._data = data

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        self._data._after_restoring(trainer)

    def on_before_backward(self, trainer: Any, pl_module: Any, loss: torch.Tensor) -> None:
        if self._data._training is not None and self._data._training.fillers.has_stood_in:
            loss.register_hook(torch.zeros_like)


class _TrainingLoader(ContinuousLoader):
    """Its state is that of the last optimizer step, as a checkpoint has no gradients that were being accumulated."""

    def __init__(self, loader: DataLoader, trainer: Any) -> None:
        super().__init__(loader)
        self._trainer = trainer
        self._before_step: tuple[int, dict[str, Any]] | None = None  # a step's first batch, and the state before it

    def __iter__(self) -> Iterator[Any]:
        if self._trainer is None:
            return self.one_epoch()
        # Lightning reads a loader with no length one batch ahead, to see its end coming. This one has none.
        if (fetcher := self._trainer.fit_loop._data_fetcher) is not None:
            fetcher.prefetch_batches = 0
        return self._noting_steps(super().__iter__())

    def state(self) -> dict[str, Any]:
        if self._before_step is not None:
            first, state = self._before_step
            batches = self._progress.current
            has_stepped = self._progress.is_last_batch or batches.processed % self._trainer.accumulate_grad_batches == 0
            if batches.ready > batches.processed or not has_stepped:
                return state | {"unlearnt": batches.processed - first}
        return super().state()

    def take_back_unlearnt(self, state: Mapping[str, Any]) -> None:
        """Lightning had counted batches whose gradients the checkpoint lost. They come again."""
        if state.get("unlearnt") and self._trainer.global_step == state["global_step"]:
            self._progress.increment_by(-state["unlearnt"])

    # Lightning warns of a loader that lacks these two. But it would not call the second for a checkpoint made between
    # epochs, so the data module holds the state.
    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        pass

    @property
    def _progress(self) -> Any:
        return self._trainer.fit_loop.epoch_loop.batch_progress

    def _noting_steps(self, items: Iterator[Any]) -> Iterator[Any]:
        while True:
            if (index := self._progress.current.ready) % self._trainer.accumulate_grad_batches == 0:
                self._before_step = index, ContinuousLoader.state(self) | {"global_step": self._trainer.global_step}
            yield next(items)


class _Unwrapped:
    """Lightning rebuilds a DataLoader that it predicts with, and leaves other iterables alone."""

    def __init__(self, loader: DataLoader) -> None:
        self._loader = loader

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[Any]:
        return iter(self._loader)


def _tensors_and_valid(batch: Batch) -> dict[str, Any]:
    return {"valid": torch.from_numpy(batch.valid), **batch.torch()}
