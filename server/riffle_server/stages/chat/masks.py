"""Turns spans of characters into a mask of tokens. A token counts if any of its characters does.

tokenizers 1.x gives no offsets. But a tokenizer first splits a text at its added tokens, so the stretch from the last
of those to an edge of a span can be tokenized alone, and its tokens counted. That is mostly a turn's short header.
"""

from __future__ import annotations

from bisect import bisect_right
from collections import Counter
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import numpy.typing as npt

from riffle_server.stages.chat.template import Span
from riffle_server.stages.chat.turns import shared_length
from riffle_server.stages.tokens.tokenizer import Tokenizer

_SHORT = 200  # characters of a stretch whose tokens are worth remembering


class Masker:
    """Threads may share it."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer, self._added = tokenizer, tokenizer.added_tokens
        self._is_added = np.zeros(tokenizer.largest_id + 1, bool)
        self._is_added[list(self._added)] = True
        self._short_ids = lru_cache(1024)(self._ids)

    def mask(self, text: str, ids: npt.NDArray[Any], spans: Sequence[Span]) -> npt.NDArray[np.bool_]:
        mask, (characters, tokens) = np.zeros(len(ids), bool), self._anchors(text, ids)

        def token_at(edge: int, rounding_up: bool) -> int:
            if edge == len(text):
                return len(ids)
            anchor = bisect_right(characters, edge) - 1
            stretch, first = text[characters[anchor] : edge], tokens[anchor]
            alone = self._short_ids(stretch) if len(stretch) < _SHORT else self._ids(stretch)
            within = ids[first : first + len(alone) + 8].tolist()
            return first + (len(alone) if within[: len(alone)] == alone else self._count(alone, within, rounding_up))

        for start, end in spans:
            if start < end:
                mask[token_at(start, False) : token_at(end, True)] = True
        return mask

    def _ids(self, text: str) -> list[int]:
        return self._tokenizer.ids_of([text])[0]

    def _anchors(self, text: str, ids: npt.NDArray[Any]) -> tuple[list[int], list[int]]:
        """Where the text and each added token begin, in characters and in tokens."""
        places = np.flatnonzero(self._is_added[ids])
        added = [self._added[each] for each in ids[places].tolist()]
        sure = {token for token, count in Counter(added).items() if text.count(token) == count}
        characters, tokens, end = [0], [0], 0
        for token, place in zip(added, places.tolist(), strict=True):
            if token in sure and (start := text.find(token, end)) >= 0:
                end = start + len(token)
                characters.append(start)
                tokens.append(place)
        return characters, tokens

    def _count(self, alone: list[int], within: list[int], rounding_up: bool) -> int:
        """How many of `within` lie before an edge that one of them crosses, by the lengths of their spellings."""
        count = shared_length(alone, within)
        left = sum(len(self._tokenizer.spelling(each)) for each in alone[count:])
        while left > 0 and count < len(within):
            left -= len(self._tokenizer.spelling(within[count]))
            count += left >= 0 or rounding_up
        return count
