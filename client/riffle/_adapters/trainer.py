"""The Trainer of Transformers, reading streams. Their place is saved in each checkpoint's trainer_state.json."""

from __future__ import annotations

import contextlib
import functools
import json
import re
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.trainer import TRAINER_STATE_NAME
from transformers.trainer_utils import get_last_checkpoint

from riffle._adapters.accelerate import PreparedLoader, check_rank, refuse_sequence_parallelism
from riffle._adapters.continuous import ContinuousLoader
from riffle._adapters.fillers import WithoutFillers
from riffle._adapters.trainer_inputs import CausalModel, DefaultTransform, computes_own_loss
from riffle._adapters.workers import Transform
from riffle._stream.stream import Stream, cursor_of
from riffle._wire.errors import CheckpointError, RecipeError
from riffle._wire.packed import IGNORED_LABEL
from riffle.torch import DataLoader, IterableDataset

_KEY = "riffle"
_ACCUMULATION, _SINCE = "accumulation", "counted_since"
STREAMED = (Stream, IterableDataset, DataLoader)  # the datasets that are Riffle's
_LOADER_OPTIONS = ("num_workers", "pin_memory", "persistent_workers", "prefetch_factor", "multiprocessing_context")


class Trainer(transformers.Trainer):
    """A `transformers.Trainer` whose datasets may be streams, or riffle.torch's datasets and loaders.

    It can be mixed into other trainers: `class Mine(riffle.hf.Trainer, transformers.Seq2SeqTrainer)`.
    """

    __module__ = "riffle.hf"

    _training: ContinuousLoader | None = None
    _first_state: dict[str, Any]
    _before_step: tuple[int, dict[str, Any]] | None = None  # a step under way, and the state without its batches
    _weightless: tuple[Any, ...] = ()  # the inputs of this step that stand in for a batch of fillers
    _counted_since = 0  # the optimizer step since which the batch size and the accumulation have been as they are
    _is_unchecked = False  # the next inputs are the first of a `train` or of an evaluation

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        if not isinstance(self.train_dataset, STREAMED):
            self._training = None
            return super().train(resume_from_checkpoint, *args, **kwargs)
        if self.args.auto_find_batch_size:
            raise RecipeError("auto_find_batch_size cannot change a stream's batch size. Turn it off.")
        refuse_sequence_parallelism(self.accelerator)
        # Where there is no last checkpoint, the Trainer raises its own error.
        folder = get_last_checkpoint(self.args.output_dir) if resume_from_checkpoint is True else resume_from_checkpoint
        training, self._before_step = self._training_loader(), None
        state, step = self._saved_state(Path(folder)) if folder else (self._first_state, 0)
        training.resume(state)
        now = training.state() | {_ACCUMULATION: self.args.gradient_accumulation_steps}
        counts_on = all(state.get(name) == now[name] for name in ("epoch_steps", "global_batch", _ACCUMULATION))
        self._counted_since = state[_SINCE] if counts_on and not self.args.ignore_data_skip else step
        self._is_unchecked = True
        # On the instance, so that it also covers a subclass's own `training_step`.
        with changed(self, {"training_step": functools.partial(self._weighted_step, self.training_step)}):
            return super().train(folder or resume_from_checkpoint, *args, **kwargs)

    def get_train_dataloader(self) -> Any:
        return self._training_loader() if isinstance(self.train_dataset, STREAMED) else super().get_train_dataloader()

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        if isinstance(dataloader, ContinuousLoader):
            return dataloader
        return super().get_resumed_dataloader(dataloader, num_batches)

    def get_batch_samples(self, epoch_iterator: Iterator[Any], *args: Any, **kwargs: Any) -> Any:
        self._weightless = ()
        if (training := self._training) is None:
            return super().get_batch_samples(epoch_iterator, *args, **kwargs)
        self._before_step = self.state.global_step, training.state()

        def noted(inputs: Any) -> Any:
            self._weightless += () if training.loader._extent.valid.any() else (inputs,)
            return inputs

        return super().get_batch_samples(map(noted, epoch_iterator), *args, **kwargs)

    def _get_num_items_in_batch(self, batch_samples: list[Any], *args: Any, **kwargs: Any) -> Any:
        counted = [_without_labels(each) if self._is_weightless(each) else each for each in batch_samples]
        count = super()._get_num_items_in_batch(counted, *args, **kwargs)
        # A step without a target would have the loss 0 / 0.
        return torch.where(count > 0, count, 1) if self._training is not None and torch.is_tensor(count) else count

    def _is_weightless(self, inputs: Any) -> bool:
        return any(inputs is each for each in self._weightless)

    def _weighted_step(self, step: Callable[..., torch.Tensor], model: Any, inputs: Any, *args: Any) -> torch.Tensor:
        if not self._is_weightless(inputs):
            return step(model, inputs, *args)
        backward = self.accelerator.backward
        with changed(self.accelerator, {"backward": lambda loss, **options: backward(loss * 0, **options)}):
            return torch.zeros_like(step(model, inputs, *args))

    def _prepare_inputs(self, inputs: Any) -> Any:
        if self._is_unchecked and (model := CausalModel.of(self)) is not None:
            model.check(inputs)
        self._is_unchecked = False
        return super()._prepare_inputs(inputs)

    def _save_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        if self._training is not None:
            # On SIGTERM, a checkpoint is made after a step's batches were taken, but before they are learnt.
            step, state = self._before_step or (None, {})
            saved: Any = self.state.stateful_callbacks
            # With these, `riffle explain` turns optimizer steps into batches.
            counting = {_ACCUMULATION: self.args.gradient_accumulation_steps, _SINCE: self._counted_since}
            saved[_KEY] = (state if step == self.state.global_step else self._training.state()) | counting
        super()._save_checkpoint(*args, **kwargs)

    def get_total_train_batch_size(self, args: Any) -> int:
        if self._training is None:
            return super().get_total_train_batch_size(args)
        return int(cursor_of(self._training.loader.stream).global_batch * args.gradient_accumulation_steps)

    def num_examples(self, dataloader: Any) -> int:
        if isinstance(dataloader, ContinuousLoader):
            return len(dataloader) * cursor_of(dataloader.loader.stream).global_batch
        if isinstance(dataloader, PreparedLoader):
            return sum(source.size for source in dataloader.stream.sources)
        return super().num_examples(dataloader)

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        own: Any = self.eval_dataset
        data = own[eval_dataset] if isinstance(eval_dataset, str) else own if eval_dataset is None else eval_dataset
        return (
            self._evaluation_loader(data) if isinstance(data, STREAMED) else super().get_eval_dataloader(eval_dataset)
        )

    def get_test_dataloader(self, test_dataset: Any) -> Any:
        is_ours = isinstance(test_dataset, STREAMED)
        return self._evaluation_loader(test_dataset) if is_ours else super().get_test_dataloader(test_dataset)

    def evaluation_loop(self, dataloader: Any, *args: Any, **kwargs: Any) -> Any:
        if not isinstance(dataloader, _EvaluationLoader):
            return super().evaluation_loop(dataloader, *args, **kwargs)
        # Each rank's loss is then the mean of its own batch, repeated for each sample that the batch could hold.
        settings = {"per_device_eval_batch_size": dataloader._largest, "average_tokens_across_devices": False}
        own = {"gather_function": dataloader._gather, "_is_unchecked": True}
        with changed(self.args, settings), changed(self, own):
            output = super().evaluation_loop(dataloader, *args, **kwargs)  # type: ignore[arg-type]
        return output._replace(num_samples=dataloader._loader._extent.end)

    def _training_loader(self) -> ContinuousLoader:
        data: Any = self.train_dataset
        if self._training is None or self._training.loader.stream is not getattr(data, "stream", data):
            self._training = ContinuousLoader(self._loader(data, is_training=True))
            self._first_state = self._training.state()
        return self._training

    def _saved_state(self, folder: Path) -> tuple[Mapping[str, Any], int]:
        """The stream's state, and the optimizer steps taken."""
        try:
            trainer_state = transformers.TrainerState.load_from_json(str(folder / TRAINER_STATE_NAME))
        except (FileNotFoundError, json.JSONDecodeError):  # the Trainer writes this file last
            if not (folder.is_dir() and re.fullmatch(r"checkpoint-\d+", folder.name)):
                raise  # never advise deleting any other folder
            # Falling back is not safe: nodes with disks of their own could choose different steps.
            raise CheckpointError(
                f"{folder} is incomplete, as after a crash in the middle of a save: its {TRAINER_STATE_NAME} is "
                "missing or cut short. Delete that folder, so that the checkpoint before it is the last, and run again."
            ) from None
        saved: Any = trainer_state.stateful_callbacks
        if _KEY not in saved and not self.args.ignore_data_skip:
            raise CheckpointError(
                f"{folder} was not saved by riffle.hf.Trainer from a stream, so it does not say which samples were "
                "used. To go on from where the stream stands, set ignore_data_skip=True."
            )
        return saved.get(_KEY, self._first_state), trainer_state.global_step

    def _evaluation_loader(self, data: Any) -> _EvaluationLoader:
        loader = self._loader(data, is_training=False)
        if not cursor_of(loader.stream).request.evaluation:
            raise RecipeError("each evaluation would see other samples. Open its stream with evaluation=True.")
        return _EvaluationLoader(loader, self.accelerator, device=None)

    def _loader(self, data: Stream | IterableDataset | DataLoader, is_training: bool) -> DataLoader:
        dataset = data.dataset if isinstance(data, DataLoader) else data
        stream, transform = (dataset, None) if isinstance(dataset, Stream) else (dataset.stream, dataset.transform)
        check_rank(stream, self.accelerator, self.get_tp_size() * self.get_cp_size())
        owner, prefix = (data, "") if isinstance(data, DataLoader) else (self.args, "dataloader_")
        options = {name: getattr(owner, prefix + name) for name in _LOADER_OPTIONS}
        if isinstance(data, DataLoader):
            options |= {"timeout": data.timeout, "worker_init_fn": data.worker_init_fn, "generator": data.generator}
        transform = transform or self._default_transform(is_training)
        keeps_copies = is_training and computes_own_loss(self)  # such a loss may need equal batches on all ranks
        return DataLoader(stream, WithoutFillers(transform, keeps_copies), **options)

    def _default_transform(self, is_training: bool) -> Transform:
        return DefaultTransform.of(self, is_training)


class _EvaluationLoader(PreparedLoader):
    """Marks the loaders that this Trainer made for an evaluation."""


def _without_labels(inputs: Any) -> Any:
    if not isinstance(inputs, Mapping):
        return inputs
    names = [name for name in ("labels", "shift_labels") if torch.is_tensor(inputs.get(name))]
    return {**inputs, **{name: torch.full(inputs[name].shape, IGNORED_LABEL) for name in names}}


@contextlib.contextmanager
def changed(target: Any, attributes: Mapping[str, Any]) -> Iterator[None]:
    before = {name: getattr(target, name) for name in attributes}
    vars(target).update(attributes)
    try:
        yield
    finally:
        vars(target).update(before)
