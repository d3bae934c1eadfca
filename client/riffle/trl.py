"""TRL: trainers for supervised fine-tuning and for preference pairs that read streams, and resume as riffle.hf's does.

The recipe does what TRL's preparation of a dataset would: chat templates, masks and packing.
"""

from __future__ import annotations

import functools
import inspect
from typing import Any, ClassVar

from riffle._adapters.extras import check_version as _check_version
from riffle._adapters.extras import extra

with extra("riffle.trl", "trl"):
    import torch

    for _package in ("trl", "transformers", "accelerate"):
        _check_version("riffle.trl", _package)
    import datasets
    import trl

from riffle._adapters.accelerate import PreparedLoader
from riffle._adapters.trainer import STREAMED, Trainer, changed
from riffle._adapters.trainer_inputs import DefaultTransform
from riffle._adapters.trl_inputs import PAIRS, Truncation, dpo_inputs, sft_inputs
from riffle._adapters.workers import Transform
from riffle._wire.errors import RecipeError

__all__ = ["DPOTrainer", "SFTTrainer"]


class _StreamTrainer(Trainer):
    """TRL's constructors check the dataset's type and read its first row, so they are given a stand-in."""

    _wrapped: ClassVar[Any]
    _refused: ClassVar[dict[str, str]]  # arguments and settings that act on a dataset, and what to do instead
    args: Any

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        given = inspect.signature(self._wrapped).bind(*args, **kwargs).arguments
        data, self._stand_in = given.get("train_dataset"), datasets.Dataset.from_dict({"input_ids": [[0]]})
        if not isinstance(data, STREAMED):
            super().__init__(*args, **kwargs)
            return
        for name, instead in self._refused.items():
            if given.get(name) or getattr(given.get("args"), name, None):
                raise RecipeError(f"`{name}` cannot act on a stream. Leave it out, and {instead}.")
        super().__init__(**given | {"train_dataset": self._stand_in})
        self.train_dataset = data

    def _prepare_dataset(self, dataset: Any, *args: Any, **kwargs: Any) -> Any:
        if dataset is self._stand_in or isinstance(dataset, STREAMED):
            return dataset
        return self._wrapped._prepare_dataset(self, dataset, *args, **kwargs)

    def _truncation(self) -> Truncation:
        if self.args.truncation_mode not in ("keep_start", "keep_end"):
            raise RecipeError(f'truncation_mode is {self.args.truncation_mode!r}. Use "keep_start" or "keep_end".')
        return Truncation(self.args.max_length, self.args.truncation_mode)


class SFTTrainer(_StreamTrainer, trl.SFTTrainer):  # type: ignore[misc]
    """A `trl.SFTTrainer` whose datasets may be streams of `input_ids` and `loss_mask`, packed or not."""

    _wrapped = trl.SFTTrainer
    _refused: ClassVar[dict[str, str]] = {
        "packing": "add `pack` to the recipe",
        "assistant_only_loss": "use `tokenize: {chat: COLUMN}` in the recipe, which trains on the assistant's turns",
        "completion_only_loss": "name `prompt` and `completion` under `tokenize` in the recipe",
        "formatting_func": "use `template` in the recipe",
        "chat_template_path": "name the `chat_template` under `tokenize` in the recipe, and give it to the tokenizer",
    }

    def _default_transform(self, is_training: bool) -> Transform:
        default = DefaultTransform.of(self, is_training)
        if default.causal is None or default.is_by_hand:
            return default
        return functools.partial(sft_inputs, default.causal, self._truncation(), is_training)

    def _reject_skip_prepare_without_labels(self, named: dict[str, Any], *args: Any) -> None:
        others = {name: each for name, each in named.items() if not isinstance(each, STREAMED)}
        super()._reject_skip_prepare_without_labels(others, *args)


class DPOTrainer(_StreamTrainer, trl.DPOTrainer):  # type: ignore[misc]
    """A `trl.DPOTrainer` whose datasets may be streams of `input_ids` and `loss_mask` for `chosen_` and `rejected_`."""

    _wrapped = trl.DPOTrainer
    _refused: ClassVar[dict[str, str]] = {
        "precompute_ref_log_probs": "the reference model will run at each step",
        "data_collator": "pass riffle.torch.IterableDataset(stream, transform) with a transform that does its work",
    }

    def _default_transform(self, is_training: bool) -> Transform:
        return functools.partial(dpo_inputs, self._truncation())

    def _weighted_step(self, step: Any, model: Any, inputs: Any, *args: Any) -> torch.Tensor:
        if self._is_weightless(inputs) and PAIRS in inputs:
            inputs[PAIRS] = 0
        return super()._weighted_step(step, model, inputs, *args)

    def compute_loss(self, model: Any, inputs: Any, return_outputs: bool = False, *args: Any, **kwargs: Any) -> Any:
        """TRL takes for granted that all ranks have as many pairs. Here each pair counts the same, wherever it is."""
        if PAIRS not in inputs:
            return super().compute_loss(model, inputs, return_outputs, *args, **kwargs)
        if return_outputs:
            raise RecipeError("pairs from a stream give no predictions. Use `evaluate`, without `compute_metrics`.")
        inputs, accelerator = dict(inputs), self.accelerator
        own, evaluation = inputs.pop(PAIRS), accelerator.gradient_state.active_dataloader
        if isinstance(evaluation, PreparedLoader) and not evaluation._extent.valid.any():  # it gave a stand-in
            own = 0
        counts = accelerator.gather(torch.tensor([own], device=accelerator.device)).tolist()
        with changed(accelerator, {"gather": functools.partial(_gather_pairs, accelerator.gather, own, counts)}):
            loss = super().compute_loss(model, inputs, False, *args, **kwargs)
        return loss * (own * len(counts) / max(sum(counts), 1)) if model.training else loss


def _gather_pairs(gather: Any, own: int, counts: list[int], tensor: torch.Tensor) -> Any:
    """For TRL's metrics, which are totals or have a value for each pair."""
    if tensor.ndim == 0 or not any(counts):
        return gather(tensor * bool(own))
    parts = gather(torch.nn.functional.pad(tensor.detach(), (0, max(counts) - len(tensor)))).split(max(counts))
    return torch.cat([part[:count] for part, count in zip(parts, counts, strict=True)])
