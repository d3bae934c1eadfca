"""The text of the rows and token spans that `explain` finds."""

from __future__ import annotations

import json
from functools import lru_cache

import numpy as np
import pyarrow as pa

from riffle import RecipeError
from riffle_server.inspect.origins import Origin
from riffle_server.order.keys import Ints
from riffle_server.order.window import ROW_BITS
from riffle_server.run.scanned_recipe import ScannedRecipe
from riffle_server.stages.rows import row_ids
from riffle_server.stages.tokenize import TokenizeStage
from riffle_server.stages.tokens.tokenizer import Tokenizer

_KEPT_BLOCKS = 256


class Texts:
    def __init__(self, scanned: ScannedRecipe, tokenizer: Tokenizer | None) -> None:
        """`tokenizer` is for sources that hold tokens already."""
        self._scanned, self._tokenizer = scanned, tokenizer
        self._block = lru_cache(_KEPT_BLOCKS)(self._read)

    def of(self, address: int, origin: Origin) -> str:
        """`origin` is one of those of the sample at `address`."""
        source, block = self._scanned.locate(address >> ROW_BITS)
        ids, skips, rows = self._block(source, block)
        index = int(np.flatnonzero(ids == row_ids(origin.row.shard, np.array(origin.row.number)))[0])
        (row,) = rows.slice(index, 1).to_pylist()
        if (tokenizer := self._tokenizer_of(source)) and origin.tokens:
            first, last = (each - int(skips[index]) for each in origin.tokens)
            return tokenizer.decode((next(iter(row.values())) or [])[first:last])
        (value, *others) = row.values()
        return value if isinstance(value, str) and not others else json.dumps(row, ensure_ascii=False, default=str)

    def _tokenizer_of(self, source: int) -> Tokenizer | None:
        snapshot = self._scanned.snapshots[source]
        own = (each.tokenizer for each in snapshot.reader.pieces.pipeline.stages if isinstance(each, TokenizeStage))
        return next(own, self._tokenizer) if snapshot.token_column else None

    def _read(self, source: int, block: int) -> tuple[Ints, Ints, pa.Table]:
        """The IDs of a block's rows, the tokens of each that earlier blocks hold, and the columns to show."""
        snapshot = self._scanned.snapshots[source]
        names = [each.name for each in snapshot.schema if _holds_text(each.type)]
        if snapshot.token_column and self._tokenizer_of(source):
            names = [snapshot.token_column]
        if not names:
            fix = "Name the tokenizer of its tokens with --tokenizer" if snapshot.token_column else "Leave out --text"
            raise RecipeError(f'source "{self._scanned.sources[source].name}" has no column of text. {fix}.')
        names, number = ["text"] if "text" in names else names, snapshot.number_of(block)
        ids, arrays = zip(*snapshot.reader.rows(number, tuple(names)), strict=True)
        rows = pa.concat_tables([pa.table(each, names) for each in arrays], promote_options="permissive")
        all_ids = np.concatenate(ids)
        is_cut = snapshot.reader.blocks.unfinished.any()
        return all_ids, snapshot.reader.documents(number).skips if is_cut else 0 * all_ids, rows


def _holds_text(kind: pa.DataType) -> bool:
    children = (kind.field(number).type for number in range(kind.num_fields))
    return kind in (pa.string(), pa.large_string()) or any(map(_holds_text, children))
