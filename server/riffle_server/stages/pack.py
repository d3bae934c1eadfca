"""`pack` fills sequences of one length with documents.

Each pass packs a block anew, so the work is done when it is read: see tokens/packer.py.
The scan counts the sequences.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import pyarrow as pa

from riffle import DataError, RecipeError
from riffle_server.recipe.node import Node
from riffle_server.recipe.settings import Scope
from riffle_server.recipe.values import Pack, Source
from riffle_server.stages.base import BlockStage, Context
from riffle_server.stages.fields import find_field
from riffle_server.stages.rows import TOKENS
from riffle_server.stages.tokens.packer import is_number_list

_KEYS = ("length", "column", "method", "too_long", "max_documents", "shift", "eos", "pad")
_MADE_BY_PACKING = (TOKENS, "position_ids", "segment_ids")
# Columns in which a row says which of its tokens are real or count in the loss, as libraries name them.
TOKEN_LABELS = (
    *("labels", "label_ids", "attention_mask", "segment_ids", "loss_mask", "loss_masks", "loss_weights"),
    *("completion_mask", "assistant_mask", "assistant_masks", "label_mask"),
)
_DECIDE_LOSS = ("labels", "loss_mask")
_FOR_CHAT = {"method": "best_fit", "too_long": "error"}
_MAX_LENGTH = 1 << 24
_MAX_TOKEN_ID = 2**32 - 1


class PackStage(BlockStage[Pack]):
    key = "pack"
    level = "recipe"

    @staticmethod
    def parse(node: Node, scope: Scope) -> Pack | None:
        if node.is_off:
            return None
        fields = node.fields(_KEYS, "a mapping such as {length: 2048}", required=("length",))
        options: dict[str, Any] = {}
        if column := fields.given("column"):
            options["column"] = column.text("the name of a column")
        if method := fields.given("method"):
            options["method"] = method.choice(("concat", "best_fit"))
        if too_long := fields.given("too_long"):
            options["too_long"] = too_long.choice(("split", "truncate", "drop", "error"))
        if most := fields.given("max_documents"):
            options["max_documents"] = most.integer(1, _MAX_LENGTH)
        if shift := fields.given("shift"):
            options["shift"] = shift.flag()
        if eos := fields.get("eos"):
            options["eos"] = False if eos.is_off else eos.integer(most=_MAX_TOKEN_ID)
        if pad := fields.given("pad"):
            options["pad"] = pad.integer(most=_MAX_TOKEN_ID)
        return Pack(fields["length"].integer(1, _MAX_LENGTH), **options, stated=frozenset(options))

    @classmethod
    def options_in(cls, settings: Mapping[str, Any]) -> Pack | None:
        """A source of conversations has other defaults, so that none is split unless the recipe says so."""
        pack, tokenize = settings.get(cls.key), settings.get("tokenize")
        if pack and tokenize and tokenize.chat:
            defaults: dict[str, Any] = {key: value for key, value in _FOR_CHAT.items() if key not in pack.stated}
            pack = replace(pack, **defaults)
        return pack

    def prepare(self, context: Context) -> None:
        if self.options.max_documents and self.options.method != "best_fit":
            raise self.error("`max_documents` needs `method: best_fit` in `pack`. Add that.")
        self.eos = self._eos(context)  # appended to each document
        if self.tokenized:
            self.tokens, *self.number_lists = self.tokenized
        else:
            self._reach_into_column(self.options.column, context)
            self.tokens = token_column(self.source, self.schema, self.options.column, "`pack`")
            lists = (each.name for each in self.schema if is_number_list(each.type))
            self.number_lists = [name for name in lists if name not in (self.tokens, *_MADE_BY_PACKING)]

    def companions(self, unequal: Mapping[str, str], is_padded: bool = False) -> tuple[str, ...]:
        """The columns packed with the tokens, once the scan has seen them.

        `unequal` gives a shard for each that is not always as long. `is_padded`: an `attention_mask` holds a 0.
        """
        for name in sorted(unequal.keys() & _DECIDE_LOSS):
            raise DataError(
                f"{unequal[name]} has rows whose {name!r} has nulls or is not as long as {self.tokens!r}, so the two "
                "cannot be packed together. Mend the file, or leave it out with `columns`."
            )
        packed = tuple(name for name in self.number_lists if name not in unequal)
        if not self.tokenized:
            self._warn_of_labels(packed, is_padded)
        return packed

    def _reach_into_column(self, name: str, context: Context) -> None:
        """Tokens may be a field within a column. The fields beside them are not packed."""
        if name in self.schema.names or not (field := find_field(name, self.schema, context.survey)):
            return
        self.nested[name], self.schema = field, self.schema.append(pa.field(name, field.type))
        # Each look into JSON text reads the whole column.
        for label in _DECIDE_LOSS if field.in_json else TOKEN_LABELS:
            beside = f"{name.rpartition('.')[0]}.{label}"
            if (found := find_field(beside, context.schema, context.survey)) and is_number_list(found.type):
                self.warn(
                    f"field {beside!r} is not packed with the tokens. To pack it, remove `column` from `pack` and set "
                    f"`columns: {{{TOKENS}: {name}, {label}: {beside}}}`. To leave it out, set `columns: [{name}]`."
                )

    def _warn_of_labels(self, packed: tuple[str, ...], is_padded: bool) -> None:
        has_loss = any(name in packed for name in _DECIDE_LOSS)
        for name in (each.name for each in self.schema if each.name in TOKEN_LABELS and is_number_list(each.type)):
            if name not in packed and name != self.tokens:
                why = "makes its own" if name in _MADE_BY_PACKING else "needs it as long as the tokens, with no nulls"
                self.warn(
                    f"column {name!r} is left out, since `pack` {why}. Every stored token is taken for real. "
                    "Mend the files, or leave it out with `columns` to end this warning."
                )
            elif name in packed and not has_loss and (name != "attention_mask" or is_padded):
                new = "labels" if name == "label_ids" else "loss_mask"
                self.warn(
                    f"column {name!r} is packed, but `loss_mask` does not follow it, and counts every token. "
                    f"To apply it, set `columns: [{self.tokens}, {{{new}: {name}}}]`."
                )

    def _eos(self, context: Context) -> int | None:
        if self.options.eos is False or len(self.tokenized) > 1:  # a conversation or an answer comes with its end
            return None
        if self.options.eos is not None or not self.tokenized:
            return self.options.eos
        tokenizer = context.loaded["tokenize"].value.tokenizer
        if tokenizer.eos is None:
            raise RecipeError(
                f"tokenizer {tokenizer.name} names no end-of-document token. Give its ID as `pack: {{eos: ID}}`, "
                "or set `eos: false` to append none."
            )
        return int(tokenizer.eos)


def token_column(source: Source, schema: pa.Schema, name: str, why: str) -> str:
    """`name`, if that column holds tokens."""
    kind = schema.field(name).type if name in schema.names else None
    if kind is None or not hasattr(kind, "value_type") or not pa.types.is_integer(kind.value_type):
        found = f"has no column {name!r}" if kind is None else f"holds {kind} in column {name!r}"
        raise RecipeError(
            f'{source.place}: {why} needs lists of token IDs, but source "{source.name}" {found}. Add `tokenize`, '
            "or name the right column with `pack: {column: ...}` or `columns`. "
            f"It has: {', '.join(schema.names[:40])}."
        )
    return name
