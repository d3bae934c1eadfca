"""Reads what a row holds as the turns that a chat template expects, and says which of them are answers."""

from __future__ import annotations

import json
from collections.abc import Sequence
from difflib import get_close_matches
from functools import lru_cache
from typing import Any, NamedTuple

import pyarrow as pa

Turn = dict[str, Any]
_SHAREGPT_ROLES = {
    **dict.fromkeys(("human", "user"), "user"),
    **dict.fromkeys(("gpt", "chatgpt", "assistant", "bot", "model", "bing", "bard"), "assistant"),
    **dict.fromkeys(("tool", "observation", "function_response"), "tool"),
    "system": "system",
}
_REASONING = ("reasoning_content", "thinking", "reasoning")


class Malformed(Exception):
    """What is wrong with one row. The caller knows which row."""


class Example(NamedTuple):
    """A conversation or a plain text."""

    whole: list[Turn] | str
    prompt_length: int  # in turns or characters. The loss begins after it


def values_of(column: pa.Array, is_json: bool) -> list[Any]:
    """JSON text stays text here, so that `parsed` can blame a row."""
    values = column.to_pylist(maps_as_pydicts="strict")
    return values if is_json or not pa.types.is_nested(column.type) else [_without_nulls(each) for each in values]


def _without_nulls(value: Any) -> Any:
    """Arrow fills the absent fields of a struct with nulls, which a template would take to be present."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return [_without_nulls(item) for item in value] if isinstance(value, list) else value


def parsed(value: Any, column: str) -> Any:
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError) as error:
        raise Malformed(f"{column!r} holds text that is not JSON ({error})") from None


def read_tools(value: Any, column: str) -> list[Any] | None:
    """Datasets store the list, or each tool in it, as JSON text."""
    tools = parsed(value or None, column) or None
    if tools is not None and not isinstance(tools, list):
        raise Malformed(f"{column!r} is not a list of tools")
    tools = tools and [parsed(each, column) for each in tools]
    if not all(isinstance(each, dict) for each in tools or ()):
        raise Malformed(f"a tool in {column!r} is not an object")
    return tools


def read_turns(value: Any, column: str) -> list[Turn]:
    if isinstance(value, dict) and value and all(isinstance(each, list) for each in value.values()):
        # How `datasets` stored a Sequence of structs.
        if len({len(each) for each in value.values()}) > 1:
            raise Malformed(f"the lists in {column!r} differ in length")
        value = [dict(zip(value, each, strict=True)) for each in zip(*value.values(), strict=True)]
    elif isinstance(value, dict):
        value = [value]
    if not isinstance(value, list) or not value:
        raise Malformed(f"{column!r} is {'not a list of turns' if value else 'empty'}")
    return [_turn(parsed(each, column), f"turn {at} of {column!r}") for at, each in enumerate(value)]


def _turn(stored: Any, name: str) -> Turn:
    if not isinstance(stored, dict):
        raise Malformed(f"{name} is not an object with `role` and `content`")
    turn = {key: value for key, value in stored.items() if value is not None}
    if "role" not in turn and isinstance(speaker := turn.pop("from", None), str):
        if speaker.lower() not in _SHAREGPT_ROLES:
            raise Malformed(f"{name} is from {speaker!r}, which is none of {', '.join(_SHAREGPT_ROLES)}")
        turn["role"] = _SHAREGPT_ROLES[speaker.lower()]
        if "value" in turn:
            turn["content"] = turn.pop("value")
    if not isinstance(turn.get("role"), str):
        raise Malformed(f"{name} has no `role` or `from`")
    if meant := _misspelt(role := turn["role"][:100]):
        raise Malformed(f"{name} has the role {role!r}, which must be written {meant!r}")
    if not isinstance(turn.get("content", "" if turn.get("tool_calls") else None), str | list | dict):
        raise Malformed(f"{name} has no text as its `content` or `value`")
    if turn.get("weight", 1) not in (0, 1):
        raise Malformed(f"{name} has the weight {turn['weight']!r}, but a turn can only count (1) or not (0)")
    for key in _REASONING:  # templates differ in which they read, so Transformers gives them both of these
        if key in turn:
            return {"thinking": turn[key], **turn, "reasoning_content": turn[key]}
    return turn


@lru_cache(256)
def _misspelt(role: str) -> str | None:
    """The usual role that this one stands for. A template would write it out, and an answer would lose its loss."""
    plain = "".join(role.split()).lower()
    if plain == "ai" or _SHAREGPT_ROLES.get(plain) == "assistant" or get_close_matches(plain, ["assistant"], 1, 0.8):
        plain = "assistant"
    return plain if plain != role and plain in _SHAREGPT_ROLES.values() else None


def with_prompt(prompt: Any, answers: Sequence[Any], columns: Sequence[str]) -> list[Example]:
    """`columns` names the prompt, or is "" for none, and then each answer. An answer may repeat the prompt."""
    for value, column in zip((prompt, *answers), columns, strict=True):
        if column and value is None:
            raise Malformed(f"{column!r} is null")
    if all(isinstance(each, str) for each in (prompt or "", *answers)):
        length = len(prompt) if columns[0] else shared_length(answers[0], answers[-1])
        return [Example((prompt or "") + each, length) for each in answers]

    asked = [] if prompt is None else _as_turns(prompt, "user", columns[0])
    wholes = [_as_turns(each, "assistant", column) for each, column in zip(answers, columns[1:], strict=True)]
    if asked and all(whole[0]["role"] == "assistant" for whole in wholes):
        return [Example(asked + whole, len(asked)) for whole in wholes]
    # The answers are whole conversations. What the two of a pair share is its prompt.
    lengths = [_after(asked, whole, columns[0]) for whole in wholes]
    if len(wholes) > 1:
        lengths = [min(shared_length(*wholes), len(whole) - 1) for whole in wholes]
    return [Example(whole, length) for whole, length in zip(wholes, lengths, strict=True)]


def shared_length(one: Sequence[object], other: Sequence[object]) -> int:
    """Of the start that the two have in common."""
    pairs = enumerate(zip(one, other, strict=False))
    return next((at for at, pair in pairs if pair[0] != pair[1]), min(len(one), len(other)))


def _as_turns(value: Any, role: str, column: str) -> list[Turn]:
    return [{"role": role, "content": value}] if isinstance(value, str) else read_turns(value, column)


def _after(asked: list[Turn], whole: list[Turn], column: str) -> int:
    """Where the conversation goes on after the prompt that it repeats."""
    wanted, found = ([(turn["role"], str(turn.get("content")).strip()) for turn in each] for each in (asked, whole))
    for at in range(len(found) - len(wanted) + 1):
        if found[at : at + len(wanted)] == wanted:
            return at + len(wanted)
    raise Malformed(f"its answer neither begins with the assistant's turn nor repeats {column!r}")


def trained_turns(turns: list[Turn], first: int, only_last: bool) -> list[int]:
    """The assistant's turns from `first` on, less those that the row gives no weight."""
    answers = [at for at in range(first, len(turns)) if turns[at]["role"] == "assistant"]
    trained = [at for at in answers if turns[at].get("weight", 1)]
    if not trained:
        roles = ", ".join(dict.fromkeys(repr(turn["role"][:40]) for turn in turns[first:][:20]))
        why = "each of the assistant's turns has weight 0" if answers else f'it has no "assistant" turn, only {roles}'
        raise Malformed(f"no token would carry loss, as {why}")
    return trained[-1:] if only_last else trained
