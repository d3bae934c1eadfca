"""Text to token IDs, as the model's own tokenizer gives them. It works with `tokenizers` 0.20 to 1.x."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa

from riffle import RecipeError
from riffle._wire.columns import dtype_of
from riffle_server.stages.tokens.tokenizer_files import INSTALL, Token, TokenizerFiles

_TEXTS_AT_ONCE_BYTES = 2 << 20  # an encoding takes about a hundred times the memory of its text
_USUAL_EOS = ("<|endoftext|>", "</s>", "<|end_of_text|>", "<eos>", "[EOS]", "[SEP]")


class Tokenizer:
    """It neither truncates nor pads. Threads may share it, and it can be pickled.

    `special_tokens` adds what the tokenizer adds to plain text, less a final EOS if packing appends one.
    `as_released` reads the files as release 1.0 did: tokenizer.json, and the EOS of tokenizer_config.json.
    """

    def __init__(
        self, files: TokenizerFiles, special_tokens: bool = False, packs_eos: bool = False, as_released: bool = False
    ) -> None:
        self._arguments = files, special_tokens, packs_eos, as_released
        self.name, self.files, self.notes = files.name, files, [*files.notes]
        splits_special = bool(files.config.get("split_special_tokens"))
        editable, missing = _parse(files, as_released)
        compiled, self._encode = _compile(editable, splits_special and not as_released)
        self._compiled = compiled
        self.largest_id: int = max(compiled.get_vocab(with_added_tokens=True).values(), default=0)
        self.type = pa.list_(pa.uint16() if self.largest_id < 1 << 16 else pa.uint32())
        self.dtype = dtype_of(self.type.value_type)
        added = compiled.get_added_tokens_decoder()
        self.added_tokens: dict[int, str] = {number: token.content for number, token in added.items()}
        self.special_tokens: list[str] = [token.content for token in added.values() if token.special]
        self.eos = self._eos(TokenizerFiles("", "", files.config) if as_released else files)
        if as_released and (missing or splits_special or self.eos != self._eos(files)):
            names = ", ".join(token["content"] for token in missing[:5]) or "its special tokens"
            self.notes.append(
                f"This run began under Riffle 1.0, which ignored what the files beside tokenizer.json of {self.name} "
                f"say about {names}. It keeps the tokens that it had. A new run gets the model's own."
            )

        self._before, self._after = self._added_to_text()
        if packs_eos and self._after[-1:] == [self.eos]:
            self._after.pop()
        self.adds = [compiled.id_to_token(each) for each in (*self._before, *self._after)]
        usual = {"bos_token": None if files.config else next(iter(self._before), None), "eos_token": self.eos}
        self.named_tokens = {role: self.spelling(each) for role, each in usual.items() if each is not None}
        self.named_tokens |= {role: token["content"] for role, token in files.named_tokens().items()}
        if not special_tokens:
            self._before, self._after = [], []
        changes = [[] if as_released else missing, splits_special and not as_released, self._before, self._after]
        text = files.definition + (json.dumps(changes, sort_keys=True) if any(changes) else "")
        self.digest = hashlib.sha256(text.encode()).hexdigest()

    def __reduce__(self) -> tuple[Callable[..., Tokenizer], tuple[object, ...]]:
        return _shared, self._arguments

    def encode(self, texts: pa.Array) -> pa.Array:
        """A list of IDs for each text. A null has none."""
        at_once = max(1, len(texts) * _TEXTS_AT_ONCE_BYTES // max(texts.nbytes, 1))
        parts = [pa.array([], self.type)]
        for first in range(0, len(texts), at_once):
            some = texts.slice(first, at_once)
            lengths, values = _joined(
                self._encode(some.fill_null("").to_pylist(), add_special_tokens=False), self.dtype
            )
            offsets = np.append(0, lengths.cumsum())
            if added := self._before + self._after:
                is_text = np.asarray(some.is_valid())
                places = [offsets[:-1][is_text]] * len(self._before) + [offsets[1:][is_text]] * len(self._after)
                values = np.insert(values, np.column_stack(places).ravel(), np.tile(added, is_text.sum()))
                offsets[1:] += len(added) * is_text.cumsum()
            parts.append(pa.ListArray.from_arrays(offsets.astype(np.int32), values))
        return pa.concat_arrays(parts)

    def ids_of(self, texts: list[str]) -> list[list[int]]:
        """With no special tokens but those that the texts spell."""
        return [each.ids for each in self._encode(texts, add_special_tokens=False)]

    def around(self, ids: list[int], eos: int | None) -> tuple[list[int], list[int]]:
        """What to put before and after these IDs, so that they have their special tokens and `eos` once."""
        after = [*self._after, eos] if eos is not None and self._after[-1:] != [eos] else self._after
        return self._before * (ids[: len(self._before)] != self._before), after * (ids[-len(after) :] != after)

    def spelling(self, token: int) -> str:
        return str(self._compiled.id_to_token(token) or "")

    def decode(self, ids: Sequence[int]) -> str:
        return str(self._compiled.decode(list(ids), skip_special_tokens=False))

    def _eos(self, files: TokenizerFiles) -> int | None:
        named = files.named_tokens().get("eos_token")
        ids = map(self._compiled.token_to_id, [named["content"]] if named else _USUAL_EOS)
        return next((found for found in ids if found is not None), None)

    def _added_to_text(self) -> tuple[list[int], list[int]]:
        """The IDs that the tokenizer puts before and after any one text."""
        added = list(self._encode([""], add_special_tokens=True)[0].ids)
        if not added:
            return [], []
        whole = list(self._encode([self._plain_text(added)], add_special_tokens=True)[0].ids)
        before = next((at for at, each in enumerate(added) if whole[at] != each), len(added))
        return added[:before], added[before:]

    def _plain_text(self, special: Sequence[int]) -> str:
        """Some text whose first token is none of `special`. A tokenizer may know few words, and have no unknown one."""
        for text in chain("a", self._compiled.get_vocab(with_added_tokens=False)):
            try:
                ids = self._encode([text], add_special_tokens=False)[0].ids
            except Exception:  # the library raises the bare class
                continue
            if ids and ids[0] not in special:
                return str(text)
        return ""


def _joined(encodings: list[Any], dtype: np.dtype[Any]) -> tuple[np.ndarray, np.ndarray]:
    """Their lengths, and all their IDs."""
    if hasattr(encodings[0], "ids_dlpack"):  # tokenizers 1.x, where making lists takes longer than tokenizing
        arrays = [np.from_dlpack(each.ids_dlpack) for each in encodings]
        return np.array([*map(len, arrays)]), np.concatenate(arrays, dtype=dtype, casting="unsafe")
    ids = [each.ids for each in encodings]
    lengths = np.array([*map(len, ids)])
    return lengths, np.fromiter(chain.from_iterable(ids), dtype, lengths.sum())


@lru_cache(4)
def _shared(files: TokenizerFiles, special_tokens: bool, packs_eos: bool, as_released: bool) -> Tokenizer:
    """A worker is sent the tokenizer with every batch, and builds it once."""
    return Tokenizer(files, special_tokens, packs_eos, as_released)


def _parse(files: TokenizerFiles, as_released: bool) -> tuple[Any, list[Token]]:
    """The library's tokenizer, and the tokens that only the side files have."""
    try:
        import tokenizers
    except ImportError:
        raise RecipeError(INSTALL) from None
    try:
        definition = json.loads(files.definition)
        if "dropout" in definition["model"]:
            definition["model"]["dropout"] = None  # random merges would differ when a piece is tokenized again
        editable = tokenizers.Tokenizer.from_str(json.dumps(definition | {"truncation": None, "padding": None}))
        missing = files.missing_tokens({token["content"]: token for token in definition.get("added_tokens", ())})
        if not as_released:
            editable.add_tokens([tokenizers.AddedToken(**token) for token in missing])
        return editable, missing
    except Exception as error:  # the library raises the bare class
        raise RecipeError(f"{files.name} is not a tokenizer ({error}). Name a tokenizer.json file.") from None


def _compile(editable: Any, splits_special: bool) -> tuple[Any, Callable[..., list[Any]]]:
    """The object that knows the vocabulary, and the quickest way to encode a list of texts."""
    if hasattr(editable, "compile"):  # tokenizers 1.x
        compiled = editable.compile()
        return compiled, partial(compiled.encode_batch, encode_special_tokens=splits_special)
    editable.encode_special_tokens = splits_special
    return editable, editable.encode_batch_fast
