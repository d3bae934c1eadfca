"""Reads a tokenizer's files: tokenizer.json, and those beside it in which Transformers keeps more of its tokens."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from riffle import RecipeError
from riffle_server.recipe.document import decode_text
from riffle_server.storage.access import Storage
from riffle_server.storage.secrets import redact_path

INSTALL = '`tokenize` needs the packages tokenizers and jinja2: pip install "riffle-data[tokenize]"'
_NAMED_FIRST = ("bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token")
_MAX_TEMPLATE_BYTES = 1 << 20
_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")

Token = dict[str, Any]  # the arguments of an AddedToken


@dataclass(frozen=True, slots=True)
class TokenizerFiles:
    name: str
    definition: str  # the text of tokenizer.json
    config: Mapping[str, Any] = field(default_factory=dict, hash=False)  # tokenizer_config.json
    special: Mapping[str, Any] = field(default_factory=dict, hash=False)  # special_tokens_map.json
    added: Mapping[str, int] = field(default_factory=dict, hash=False)  # added_tokens.json
    notes: tuple[str, ...] = ()
    templates: tuple[tuple[str, str], ...] = ()  # chat templates by name, if they were asked for

    @property
    def settings(self) -> dict[str, Any]:
        """The two older files come first only in a folder that was saved before the config listed its tokens."""
        stated = {key: value for key, value in self.config.items() if value is not None}
        return {**self.special, **stated} if "added_tokens_decoder" in self.config else {**stated, **self.special}

    def named_tokens(self) -> dict[str, Token]:
        """By role, such as "eos_token"."""
        settings, extra = self.settings, self.settings.get("extra_special_tokens")
        settings |= extra if isinstance(extra, dict) else {}
        roles = dict.fromkeys([*_NAMED_FIRST, *(key for key in settings if key.endswith("_token"))])
        return {role: token for role in roles if (token := _token(settings.get(role), special=True))}

    def missing_tokens(self, known: Mapping[str, Token]) -> list[Token]:
        """What Transformers adds to a tokenizer that has the added tokens `known`, in the order of their IDs."""
        settings = self.settings
        extra = settings.get("extra_special_tokens") or settings.get("additional_special_tokens")
        listed = [_token(each, special=True) for each in extra] if isinstance(extra, list) else []
        special = {token["content"]: token for token in (*self.named_tokens().values(), *listed) if token}
        numbered = self.config.get("added_tokens_decoder") or {
            number: {"content": text, "special": text in special}
            for text, number in self.added.items()
            if text not in known
        }
        tokens = {token["content"]: token for key in sorted(numbered, key=int) if (token := _token(numbered[key]))}
        tokens |= {text: token for text, token in special.items() if text not in tokens and text not in known}
        return [token for text, token in tokens.items() if not token.items() <= known.get(text, {}).items()]


def _token(stated: object, **flags: bool) -> Token | None:
    if isinstance(stated, dict) and stated.get("content"):
        return {"content": stated["content"], **{flag: stated[flag] for flag in _FLAGS if flag in stated}, **flags}
    return {"content": stated, **flags} if isinstance(stated, str) and stated else None


def read_tokenizer(
    name: str, storage_options: Mapping[str, Any], as_released: bool = False, for_chat: bool = False
) -> TokenizerFiles:
    """`name` is a tokenizer.json, a folder that has one, or a name on the Hugging Face hub."""
    notes: list[str] = []
    is_path = "://" in name or Path(name).is_absolute()
    definition, read = _in_folder(name, storage_options) if is_path else _on_hub(name, notes)

    def side_file(file: str) -> dict[str, Any]:
        try:
            return dict(json.loads(read(file) or "{}"))
        except (ValueError, TypeError) as error:
            if as_released:  # 1.0 passed over such a file
                return {}
            raise RecipeError(
                f"{file} of tokenizer {name} is not a JSON object ({error}). Mend or remove it."
            ) from None

    config = side_file("tokenizer_config.json")
    is_old = "added_tokens_decoder" not in config
    special = side_file("special_tokens_map.json") if is_old or not config.get("eos_token") else {}
    added = side_file("added_tokens.json") if is_old else {}
    templates = _templates(read, config, side_file) if for_chat else {}
    return TokenizerFiles(name, definition, config, special, added, tuple(notes), tuple(templates.items()))


def _templates(
    read: Callable[[str], bytes | None], config: Mapping[str, Any], side_file: Callable[[str], dict[str, Any]]
) -> dict[str, str]:
    """Files of Jinja come before the config, and that before what a processor saved."""
    if default := read("chat_template.jinja"):
        found = {"default": default, "tool_use": read("additional_chat_templates/tool_use.jinja")}
        return {name: decode_text(text) for name, text in found.items() if text}
    stated = config.get("chat_template") or side_file("chat_template.json").get("chat_template")
    if isinstance(stated, list):
        stated = {each.get("name"): each.get("template") for each in stated if isinstance(each, dict)}
    named = stated if isinstance(stated, dict) else {"default": stated}
    return {name: text for name in ("default", "tool_use") if isinstance(text := named.get(name), str)}


def read_template(path: str, storage_options: Mapping[str, Any]) -> str:
    storage = Storage(storage_options if "://" in path else {})
    if storage.is_folder(path) or (info := storage.stat(path)) is None:
        raise RecipeError(f"chat_template {redact_path(path)} is not a file. Name a file of Jinja.")
    if info.size > _MAX_TEMPLATE_BYTES or path.lower().endswith(".json"):
        raise RecipeError(f"chat_template {redact_path(path)} is JSON, or over 1 MiB. Name a file of Jinja alone.")
    return decode_text(bytes(storage.file(info).read(0, info.size)))


def _in_folder(name: str, storage_options: Mapping[str, Any]) -> tuple[str, Callable[[str], bytes | None]]:
    storage = Storage(storage_options if "://" in name else {})
    path = f"{name.rstrip('/')}/tokenizer.json" if storage.is_folder(name) else name
    folder, _, file = path.rpartition("/")

    def read(file: str) -> bytes | None:
        info = storage.stat(f"{folder}/{file}")
        return None if info is None else bytes(storage.file(info).read(0, info.size))

    if (definition := read(file)) is None:
        raise RecipeError(f"tokenizer {path} does not exist. Name a tokenizer.json file or a model on the hub.")
    return definition.decode("utf-8-sig", "replace"), read


def _on_hub(name: str, notes: list[str]) -> tuple[str, Callable[[str], bytes | None]]:
    try:
        from huggingface_hub import hf_hub_download, try_to_load_from_cache
    except ImportError:
        raise RecipeError(INSTALL) from None

    def fetch(file: str, revision: str | None) -> Path | None:
        # A copy that is already here comes first: it needs no network, and does not change under a run.
        if (cached := try_to_load_from_cache(name, file, revision=revision)) is not None:
            return Path(cached) if isinstance(cached, str) else None
        try:
            return Path(hf_hub_download(name, file, revision=revision))
        except Exception as error:
            # A mirror's 404 lacks the hub's error code, and so comes as the cause of a vaguer error.
            response = getattr(error, "response", getattr(error.__cause__, "response", None))
            if getattr(response, "status_code", None) == 404:
                return None
            raise

    try:
        path, cause = fetch("tokenizer.json", None), "not found"
    except Exception as error:  # the hub's errors have no common class across its versions
        path, cause = None, " ".join(str(error).split())[:300]
    if path is None:
        raise RecipeError(
            f"tokenizer {name!r} is not a file, and the Hugging Face hub gave no tokenizer.json for that name "
            f"({cause}). Check the name and the network, or name a tokenizer.json file."
        )
    revision = path.parent.name

    def read(file: str) -> bytes | None:
        try:
            found = fetch(file, revision)
        except Exception:
            notes.append(
                f"The hub did not say whether tokenizer {name} has a {file}, so any tokens that only this file lists "
                "are missing. Run once with the hub in reach, or give `tokenizer` a folder with all of its files."
            )
            return None
        return found.read_bytes() if found else None

    return path.read_text("utf-8"), read
