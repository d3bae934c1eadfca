"""Text to token IDs, with Hugging Face `tokenizers`."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Mapping, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from riffle import RecipeError
from riffle._wire.columns import dtype_of
from riffle_server.recipe.values import Source
from riffle_server.storage.access import Storage

_TEXTS_AT_ONCE_BYTES = 2 << 20  # an encoding takes about a hundred times the memory of its text
_USUAL_EOS = ("<|endoftext|>", "</s>", "<|end_of_text|>", "<eos>", "[EOS]", "[SEP]")


class Tokenizer:
    """Threads may share it. It adds no special tokens, and neither truncates nor pads."""

    def __init__(self, definition: str, eos_text: str | None, name: str) -> None:
        try:
            import tokenizers
        except ImportError:
            raise RecipeError('`tokenize` needs the tokenizers package: pip install "riffle-data[tokenize]"') from None
        try:
            self._tokenizer = tokenizers.Tokenizer.from_str(definition)
        except Exception as error:  # the library raises the bare class
            raise RecipeError(f"{name} is not a tokenizer ({error}). Name a tokenizer.json file.") from None
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
        if getattr(self._tokenizer.model, "dropout", None):
            self._tokenizer.model.dropout = None  # random merges would differ when a piece is tokenized again
        self.name = name
        self.digest = hashlib.sha256(definition.encode()).hexdigest()
        largest = max(self._tokenizer.get_vocab(with_added_tokens=True).values(), default=0)
        self.type = pa.list_(pa.uint16() if largest < 1 << 16 else pa.uint32())
        ids = (self._tokenizer.token_to_id(text) for text in ([eos_text] if eos_text else _USUAL_EOS))
        self.eos: int | None = next((found for found in ids if found is not None), None)

    def encode(self, texts: pa.Array) -> pa.Array:
        """A list of IDs for each text. A null has none."""
        encode = getattr(self._tokenizer, "encode_batch_fast", self._tokenizer.encode_batch)
        dtype = dtype_of(self.type.value_type)
        texts = texts.fill_null("")
        at_once = max(1, len(texts) * _TEXTS_AT_ONCE_BYTES // max(texts.nbytes, 1))
        parts = [pa.array([], self.type)]
        for first in range(0, len(texts), at_once):
            ids = [each.ids for each in encode(texts.slice(first, at_once).to_pylist(), add_special_tokens=False)]
            offsets = np.cumsum([0, *map(len, ids)], dtype=np.int32)
            parts.append(pa.ListArray.from_arrays(offsets, np.fromiter(chain.from_iterable(ids), dtype, offsets[-1])))
        return pa.concat_arrays(parts)


def load_tokenizers(sources: Sequence[Source]) -> dict[str, Tokenizer]:
    """By the key of each source that tokenizes."""
    options = {source.tokenize.tokenizer: source.storage for source in sources if source.tokenize}
    loaded = {name: load_tokenizer(name, storage) for name, storage in options.items()}
    return {source.key: loaded[source.tokenize.tokenizer] for source in sources if source.tokenize}


def load_tokenizer(name: str, storage_options: Mapping[str, Any]) -> Tokenizer:
    """`name` is a tokenizer.json, a folder that has one, or a name on the Hugging Face hub."""
    if "://" in name or Path(name).is_absolute():
        storage = Storage(storage_options if "://" in name else {})
        path = f"{name.rstrip('/')}/tokenizer.json" if storage.is_folder(name) else name
        definition = _read(storage, path)
        if definition is None:
            raise RecipeError(f"tokenizer {path} does not exist. Name a tokenizer.json file or a model on the hub.")
        settings = _read(storage, f"{path.rpartition('/')[0]}/tokenizer_config.json")
    else:
        definition, settings = _download(name, "tokenizer.json"), _download(name, "tokenizer_config.json")
        if definition is None:
            raise RecipeError(
                f"tokenizer {name!r} is not a file, and the Hugging Face hub gave no tokenizer.json for that name. "
                "Check the name and the network, or name a tokenizer.json file."
            )
    return Tokenizer(definition, _eos_text(settings), name)


def _read(storage: Storage, path: str) -> str | None:
    info = storage.stat(path)
    return None if info is None else bytes(storage.file(info).read(0, info.size)).decode("utf-8-sig", "replace")


def _download(name: str, file: str) -> str | None:
    try:
        from huggingface_hub import hf_hub_download
    except ImportError:
        raise RecipeError('`tokenize` needs the tokenizers package: pip install "riffle-data[tokenize]"') from None
    # A copy that is already here comes first: it needs no network, and does not change under a run.
    for local_files_only in (True, False):
        try:
            return Path(hf_hub_download(name, file, local_files_only=local_files_only)).read_text("utf-8")
        except Exception:  # the hub's errors have no common class across its versions
            continue
    return None


def _eos_text(settings: str | None) -> str | None:
    try:
        eos = json.loads(settings or "{}").get("eos_token")
    except (ValueError, AttributeError):
        return None
    eos = eos.get("content") if isinstance(eos, dict) else eos
    return eos if isinstance(eos, str) else None
