"""torchtitan: a data loader for its Trainer and Validator."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from riffle._adapters.extras import extra

with extra("riffle.torchtitan", "torchtitan"):
    import grain.python as grain
    from torchtitan.components.data.collators import TextCollator
    from torchtitan.components.data.dataset import TextSequence
    from torchtitan.components.data.loader import BaseDataLoader
    from torchtitan.components.data.types import DatasetBuildContext

from riffle._adapters.causal_lm import Documents, packed_length
from riffle._batch.batch import Batch
from riffle._stream.stream import Stream
from riffle._wire.errors import RecipeError
from riffle._wire.recipe import RecipeArgument

__all__ = ["DataLoader"]


class DataLoader(BaseDataLoader):  # type: ignore[misc]
    """Microbatches of a packed recipe. torchtitan builds it from its `Config`, and saves it in its checkpoints."""

    @dataclass(kw_only=True, slots=True)
    class Config(BaseDataLoader.Config):  # type: ignore[misc]
        recipe: RecipeArgument
        options: dict[str, Any] = field(default_factory=dict)  # of the Stream
        repeat: bool = True  # or stop after one epoch. The Validator sets it

    def __init__(
        self,
        config: Config,
        *,
        dp_world_size: int,
        dp_rank: int,
        tokenizer: Any,
        max_context_length: int,
        num_tokens_per_microbatch: int,
        **_: Any,
    ) -> None:
        sequences, rest = divmod(num_tokens_per_microbatch, max_context_length)
        if rest:
            raise RecipeError(
                f"a microbatch of {num_tokens_per_microbatch:,} tokens is no whole number of sequences of "
                f"{max_context_length:,}. Make num_tokens_per_microbatch_per_dp_rank a multiple of max_context_length."
            )
        context = DatasetBuildContext(
            tokenizer=tokenizer,
            max_context_length=max_context_length,
            num_tokens_per_microbatch=num_tokens_per_microbatch,
            read_options=grain.ReadOptions(),
            num_mtp_layers=config.num_mtp_layers,
        )
        self._collate = TextCollator.Config().build(context=context)
        self._length, self._repeat = max_context_length, config.repeat
        self.max_num_documents = config.max_num_documents
        # Under "drop" a training step holds the same sequences on any number of ranks, also across an epoch's end.
        last = "drop" if config.repeat and not config.options.get("evaluation") else "pad"
        options: dict[str, Any] = {"last": last} | config.options
        self.stream = Stream(config.recipe, sequences, rank=dp_rank, world_size=dp_world_size, **options)

    def __iter__(self) -> Iterator[Any]:
        while self._repeat:
            yield from map(self._microbatch, self.stream)
        if self.stream.epoch == 0:  # or the run had ended before it was resumed
            yield from map(self._microbatch, self.stream)

    def state_dict(self) -> dict[str, str]:
        return self.stream.state_dict()

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        self.stream.load_state_dict(state_dict)

    def close(self) -> None:
        self.stream.close()

    def _microbatch(self, batch: Batch) -> Any:
        if (length := packed_length(batch, "riffle.torchtitan")) != self._length:
            raise RecipeError(
                f"the recipe packs sequences of {length:,} tokens, but training.max_context_length is "
                f"{self._length:,}. Make them equal."
            )
        tokens, targets, positions = Documents(batch).with_targets()
        if self.max_num_documents and (count := int((positions == 0).sum())) > self.max_num_documents:
            raise RecipeError(
                f"step {batch.step:,} has a microbatch of {count:,} documents, and max_num_documents is "
                f"{self.max_num_documents:,}. Raise that, or limit the documents of each sequence with "
                "`pack: {method: best_fit, max_documents: N}`."
            )
        return self._collate([TextSequence(input_ids=tokens, labels=targets, positions=positions)])
