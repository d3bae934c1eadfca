"""The Trainer of Transformers, reading streams. Their place is saved in each checkpoint's trainer_state.json."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from transformers.trainer import TRAINER_STATE_NAME
from transformers.trainer_utils import get_last_checkpoint

from riffle._adapters.accelerate import PreparedLoader, check_rank, refuse_sequence_parallelism
from riffle._adapters.continuous import ContinuousLoader
from riffle._adapters.trainer_inputs import CausalModel, DefaultTransform
from riffle._stream.stream import Stream, cursor_of
from riffle._wire.errors import CheckpointError, RecipeError
from riffle.torch import DataLoader, IterableDataset

_KEY = "riffle"
_OURS = (Stream, IterableDataset, DataLoader)
_LOADER_OPTIONS = ("num_workers", "pin_memory", "persistent_workers", "prefetch_factor", "multiprocessing_context")


class Trainer(transformers.Trainer):
    """A `transformers.Trainer` whose datasets may be streams, or riffle.torch's datasets and loaders.

    It can be mixed into other trainers: `class Mine(riffle.hf.Trainer, transformers.Seq2SeqTrainer)`.
    """

    __module__ = "riffle.hf"

    _training: ContinuousLoader | None = None
    _first_state: dict[str, Any]
    _before_step: tuple[int, dict[str, Any]] | None = None  # a step under way, and the state without its batches
    _is_unchecked = False  # the next inputs are the first of a `train` or of an evaluation

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        if not isinstance(self.train_dataset, _OURS):
            self._training = None
            return super().train(resume_from_checkpoint, *args, **kwargs)
        if self.args.auto_find_batch_size:
            raise RecipeError("auto_find_batch_size cannot change a stream's batch size. Turn it off.")
        refuse_sequence_parallelism(self.accelerator)
        # Where there is no last checkpoint, the Trainer raises its own error.
        folder = get_last_checkpoint(self.args.output_dir) if resume_from_checkpoint is True else resume_from_checkpoint
        training, self._before_step = self._training_loader(), None
        training.resume(self._saved_state(Path(folder)) if folder else self._first_state)
        self._is_unchecked = True
        return super().train(folder or resume_from_checkpoint, *args, **kwargs)

    def get_train_dataloader(self) -> Any:
        return self._training_loader() if isinstance(self.train_dataset, _OURS) else super().get_train_dataloader()

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        if isinstance(dataloader, ContinuousLoader):
            return dataloader
        return super().get_resumed_dataloader(dataloader, num_batches)

    def get_batch_samples(self, *args: Any, **kwargs: Any) -> Any:
        if self._training is not None:
            self._before_step = self.state.global_step, self._training.state()
        return super().get_batch_samples(*args, **kwargs)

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
            saved[_KEY] = state if step == self.state.global_step else self._training.state()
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
        return self._evaluation_loader(data) if isinstance(data, _OURS) else super().get_eval_dataloader(eval_dataset)

    def get_test_dataloader(self, test_dataset: Any) -> Any:
        is_ours = isinstance(test_dataset, _OURS)
        return self._evaluation_loader(test_dataset) if is_ours else super().get_test_dataloader(test_dataset)

    def evaluation_loop(self, dataloader: Any, *args: Any, **kwargs: Any) -> Any:
        if not isinstance(dataloader, _EvaluationLoader):
            return super().evaluation_loop(dataloader, *args, **kwargs)
        # Each rank's loss is then the mean of its own batch, repeated for each sample that the batch could hold.
        settings = {"per_device_eval_batch_size": dataloader._largest, "average_tokens_across_devices": False}
        own = {"gather_function": dataloader._gather, "_is_unchecked": True}
        with _changed(self.args, settings), _changed(self, own):
            output = super().evaluation_loop(dataloader, *args, **kwargs)  # type: ignore[arg-type]
        return output._replace(num_samples=dataloader._loader._extent.end)

    def _training_loader(self) -> ContinuousLoader:
        data: Any = self.train_dataset
        if self._training is None or self._training.loader.stream is not getattr(data, "stream", data):
            self._training = ContinuousLoader(self._loader(data, is_training=True))
            self._first_state = self._training.state()
        return self._training

    def _saved_state(self, folder: Path) -> Mapping[str, Any]:
        saved: Any = transformers.TrainerState.load_from_json(str(folder / TRAINER_STATE_NAME)).stateful_callbacks
        if _KEY not in saved and not self.args.ignore_data_skip:
            raise CheckpointError(
                f"{folder} was not saved by riffle.hf.Trainer from a stream, so it does not say which samples were "
                "used. To go on from where the stream stands, set ignore_data_skip=True."
            )
        state: Mapping[str, Any] = saved.get(_KEY, self._first_state)
        return state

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
        return DataLoader(stream, transform or DefaultTransform.of(self, is_training), **options)


class _EvaluationLoader(PreparedLoader):
    """Keeps fillers out of each rank's loss. A rank with no sample keeps one, since the model may need all ranks."""

    def __iter__(self) -> Iterator[Any]:
        for inputs in super().__iter__():
            valid = self._loader._extent.valid
            if valid.all() or "cu_seq_lens_q" in inputs:  # offsets need all rows, and causal_lm gave fillers no labels
                yield inputs
            else:
                kept = np.flatnonzero(valid).tolist() or [0]
                yield {name: _rows(values, kept, len(valid)) for name, values in inputs.items()}


def _rows(values: Any, kept: list[int], size: int) -> Any:
    if isinstance(values, list) and len(values) == size:
        return [values[row] for row in kept]
    return values[kept] if isinstance(values, torch.Tensor) and values.shape[:1] == (size,) else values


@contextlib.contextmanager
def _changed(target: Any, attributes: Mapping[str, Any]) -> Iterator[None]:
    before = {name: getattr(target, name) for name in attributes}
    vars(target).update(attributes)
    try:
        yield
    finally:
        vars(target).update(before)
