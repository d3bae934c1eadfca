"""What the Trainer gives its model for a batch.

With no transform, a causal model gets the arguments of `causal_lm`. A program that builds the inputs itself gets them
as it made them, and their first batch is checked for the usual mistakes.
"""

from __future__ import annotations

import functools
import inspect
import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
import transformers

from riffle._adapters import causal_models
from riffle._adapters.causal_lm import TOKEN_COLUMNS, Documents, is_packed
from riffle._batch.batch import Batch
from riffle._batch.tensors import as_tensors
from riffle._wire.errors import RecipeError
from riffle._wire.packed import IGNORED_LABEL

log = logging.getLogger("riffle")

_TRL_SFT = "trl.trainer.sft_trainer"  # its loss and its collator take labels as those of Transformers do
_USE_CAUSAL_LM = "Leave the inputs to riffle.hf.Trainer, or make them with riffle.hf.causal_lm."


@dataclass(frozen=True, slots=True)
class CausalModel:
    """What matters of a model and its Trainer. It goes to the workers, so it holds neither."""

    why_documents_mix: str | None
    uses_flash_attention: bool
    uses_cache: bool
    shifts_labels: bool
    smooths_labels: bool
    has_own_loss: bool  # the program's code sees the labels first, and may do anything with them

    @staticmethod
    def of(trainer: Any) -> CausalModel | None:
        if not causal_models.is_causal(model := _inner_model(trainer)):
            return None
        why, uses_flash = causal_models.why_documents_mix(model), causal_models.uses_flash_attention(model)
        if trainer.get_cp_size() > 1:
            why = "context parallelism does not keep documents apart"
        elif uses_flash and trainer.args.n_gpu > 1:
            why = "flash attention keeps documents apart only with a process for each GPU, as torchrun starts them"
        return CausalModel(
            why_documents_mix=why,
            uses_flash_attention=uses_flash,
            uses_cache=bool(getattr(model.config.get_text_config(), "use_cache", False)),
            shifts_labels=model.config.model_type not in causal_models.NOT_SHIFTING,
            smooths_labels=trainer.label_smoother is not None,
            has_own_loss=computes_own_loss(trainer) or _is_overridden(model, "forward"),
        )

    def inputs(self, documents: Documents, is_training: bool) -> dict[str, Any]:
        self._refuse_wrong_loss(documents)
        if self.why_documents_mix:
            inputs = documents.padded()
        elif self.uses_flash_attention and is_training and not self.has_own_loss:
            inputs = documents.flat()
        else:  # predictions need a row for each sample
            inputs = documents.rows(with_offsets=self.uses_flash_attention)
        if documents.is_shifted and (self.has_own_loss or not self.shifts_labels):
            inputs["labels"] = inputs["shift_labels"]  # as the recipe asked
        if self.has_own_loss and not self.uses_cache:
            del inputs["use_cache"]  # its code may pass that too
        return inputs

    def check(self, inputs: Any) -> None:
        """Refuses inputs that are certainly wrong, and warns of those that the program may mean or mend."""
        tokens = inputs.get("input_ids") if isinstance(inputs, Mapping) else None
        if not isinstance(tokens, torch.Tensor) or tokens.ndim != 2:
            return
        alike = {name: each for name, each in inputs.items() if getattr(each, "shape", None) == tokens.shape}
        if self.shifts_labels and "labels" in alike and _are_shifted(alike["labels"], tokens):
            if self.has_own_loss:
                log.warning(
                    "The labels are the next tokens already, as under `shift: true`. If your loss shifts them again, "
                    "the model learns to predict two ahead: take `shift` out of the recipe."
                )
            elif "shift_labels" not in inputs:
                raise RecipeError(
                    "the labels are the next tokens already, and the model would shift them again and learn to predict "
                    f"two ahead. {_USE_CAUSAL_LM} Or take `shift: true` out of the recipe."
                )
        if self.has_own_loss and "segment_ids" in inputs:
            log.warning("Your own code is given the packed columns, and must apply `segment_ids` and `loss_mask`.")
            return
        has_mask = {"labels", "loss_mask"} <= alike.keys() and not self.has_own_loss
        if has_mask and (alike["labels"] != IGNORED_LABEL)[alike["loss_mask"] == 0].any():
            log.warning("The model ignores `loss_mask`, and learns the tokens that it masks. %s", _USE_CAUSAL_LM)
        if "position_ids" in alike and (cause := self._why_attention_crosses(inputs, alike)):
            log.warning("Packed documents may attend to each other: %s.", cause)

    def _why_attention_crosses(self, inputs: Mapping[str, Any], alike: Mapping[str, torch.Tensor]) -> str | None:
        second_tokens = (alike["position_ids"] == 1) & (alike.get("attention_mask", 1) != 0)
        has_own_mask = inputs.get("attention_mask") is not None and "attention_mask" not in alike
        if has_own_mask or not (second_tokens.sum(dim=1) > 1).any():
            return None
        if "attention_mask" in alike:
            return "the inputs have an `attention_mask`, with which the model ignores where positions start again"
        if self.uses_flash_attention and len(second_tokens) > 1 and "cu_seq_lens_q" not in inputs:
            return "flash attention needs riffle.hf.causal_lm(batch, flatten=True)"
        if not self.uses_flash_attention and inputs.get("use_cache", self.uses_cache):
            return "the model tells them apart only with use_cache=False"
        return self.why_documents_mix

    def _refuse_wrong_loss(self, documents: Documents) -> None:
        if self.why_documents_mix and documents.share_rows:
            raise RecipeError(
                f"{self.why_documents_mix}, so packed documents would see each other. Take `pack` out of the recipe, "
                "and train on riffle.torch.IterableDataset(stream, riffle.hf.causal_lm). With `pack` left in, that "
                "trains on the sequences as they are."
            )
        if self.has_own_loss:
            return
        if documents.is_shifted and self.smooths_labels:
            raise RecipeError("label smoothing shifts the labels itself. Take `shift: true` out of the recipe.")
        if not documents.is_shifted and not self.shifts_labels:
            raise RecipeError(
                "this model does not shift its labels, and would learn to copy its input. Pack with `shift: true`, or "
                "pass a transform that gives the next tokens as `labels`."
            )


@dataclass(frozen=True, slots=True)
class DefaultTransform:
    columns: list[str] | None  # those that the model accepts, or None for all
    collator: Callable[[Any], Any] | None
    causal: CausalModel | None
    is_by_hand: bool  # the program's own code deals with documents and masks
    is_training: bool

    @staticmethod
    def of(trainer: Any, is_training: bool) -> DefaultTransform:
        trainer._set_signature_columns_if_needed()
        columns = trainer._signature_columns if trainer.args.remove_unused_columns else None
        collator, causal = trainer.data_collator, CausalModel.of(trainer)
        is_by_hand = causal is not None and (
            not _is_stock(collator)
            or (causal.has_own_loss if columns is None else "segment_ids" in columns or "loss_mask" in columns)
            or not inspect.getfullargspec(inspect.unwrap(type(_inner_model(trainer)).forward)).varkw
        )
        is_plain = collator is transformers.default_data_collator
        return DefaultTransform(columns, None if is_plain else collator, causal, is_by_hand, is_training)

    def __call__(self, batch: Batch) -> Any:
        names = [name for name in batch if self.columns is None or name in self.columns]
        if self.causal is not None and (is_packed(batch) or self._needs_laying_out(batch)):
            if not self.is_by_hand:
                others = [name for name in names if name not in TOKEN_COLUMNS]
                return self.causal.inputs(Documents(batch, others), self.is_training)
            if "loss_mask" in batch and "loss_mask" not in names and _masks_targets(batch):
                _warn_of_removed_mask()
        if self.collator is None:
            return as_tensors({name: batch[name] for name in names}, None)
        return self.collator(batch.arrow.select(names).to_pylist())

    def _needs_laying_out(self, batch: Batch) -> bool:
        """Whether unpacked tokens have a mask, which a collator would drop, or are ragged with no collator."""
        if "input_ids" not in batch:
            return False
        return "loss_mask" in batch or (self.collator is None and isinstance(batch["input_ids"], list))


def computes_own_loss(trainer: Any) -> bool:
    methods = "compute_loss", "training_step"
    return trainer.compute_loss_func is not None or any(_is_overridden(trainer, method) for method in methods)


def _inner_model(trainer: Any) -> Any:
    model = trainer.accelerator.unwrap_model(trainer.model, keep_torch_compile=False)
    return model.get_base_model() if hasattr(model, "get_base_model") else model  # within PEFT's wrapper


def _is_overridden(target: Any, method: str) -> bool:
    """`transformers_modules` is a model's code from the hub."""
    module = next(kind for kind in type(target).__mro__ if method in vars(kind)).__module__
    return module != _TRL_SFT and module.partition(".")[0] not in ("transformers", "transformers_modules")


def _is_stock(collator: Any) -> bool:
    """These only pad and make labels, which `causal_lm` does in their place. Masking tokens is another aim."""
    module = getattr(collator, "__module__", None)
    return module in (transformers.default_data_collator.__module__, _TRL_SFT) and not getattr(collator, "mlm", False)


def _masks_targets(batch: Batch) -> bool:
    """`pack` makes a mask of the padding, which says nothing new."""
    if not is_packed(batch):
        return True
    targets = batch["labels"] != IGNORED_LABEL if "labels" in batch else batch["segment_ids"] != 0
    return bool((targets & (batch["loss_mask"] == 0)).any())


@functools.cache
def _warn_of_removed_mask() -> None:
    log.warning(
        "The Trainer removes `loss_mask` before your code sees the batch, so the model learns the tokens that it "
        "masks. Set remove_unused_columns=False, and apply it."
    )


def _are_shifted(labels: torch.Tensor, tokens: torch.Tensor) -> bool:
    counted = labels[:, :-1] != IGNORED_LABEL
    targets = labels[:, :-1][counted]
    return torch.equal(targets, tokens[:, 1:][counted]) and not torch.equal(targets, tokens[:, :-1][counted])
