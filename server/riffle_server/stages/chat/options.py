"""The keys of `tokenize` that name conversations, or prompts and their answers."""

from __future__ import annotations

import json
from dataclasses import dataclass
from typing import Literal

from riffle_server.recipe.node import Fields, Node
from riffle_server.recipe.paths import absolute

_COLUMN_KEYS = ("chat", "prompt", "completion", "chosen", "rejected")
CHAT_KEYS = (*_COLUMN_KEYS, "tools", "train_on", "chat_template", "variables")
_FORMS = ({"chat"}, {"prompt", "completion"}, {"prompt", "chosen", "rejected"}, {"chosen", "rejected"})
_RESERVED = ("messages", "add_generation_prompt")


@dataclass(frozen=True, slots=True)
class Chat:
    """A column that is not used is ""."""

    chat: str = ""
    prompt: str = ""
    completion: str = ""
    chosen: str = ""
    rejected: str = ""
    tools: str = ""
    train_on: Literal["assistant", "last", "all"] = "assistant"
    template: str = ""  # an absolute path or URL, in place of the tokenizer's own
    variables: str = "{}"  # as JSON

    @property
    def columns(self) -> list[str]:
        """All that are read."""
        return [
            name for name in (self.chat, self.completion, self.chosen, self.rejected, self.prompt, self.tools) if name
        ]

    @property
    def answers(self) -> dict[str, str]:
        """The column that each sequence of tokens ends with, by the prefix of the columns that hold it."""
        return (
            {"chosen_": self.chosen, "rejected_": self.rejected} if self.chosen else {"": self.chat or self.completion}
        )


def parse_chat(node: Node, fields: Fields, base: str) -> Chat | None:
    given = {key: value for key in CHAT_KEYS if (value := fields.given(key))}
    if not given:
        return None
    if given.keys() & _COLUMN_KEYS not in _FORMS or fields.given("column"):
        stated = " and ".join(f"`{key}`" for key in ("column", *CHAT_KEYS) if fields.given(key))
        raise node.error(
            f"{stated} cannot stand so. Name the columns of one form: `chat`; `prompt` and `completion`; or `chosen` "
            "and `rejected`, with or without `prompt`."
        )
    chat, prompt, completion, chosen, rejected, tools = (
        given[key].text("the name of a column") if key in given else "" for key in (*_COLUMN_KEYS, "tools")
    )
    options = Chat(
        *(chat, prompt, completion, chosen, rejected, tools),
        train_on=given["train_on"].choice(("assistant", "last", "all")) if "train_on" in given else "assistant",
        template=_template(given["chat_template"], base) if "chat_template" in given else "",
        variables=_variables(given["variables"]) if "variables" in given else "{}",
    )
    if len(set(options.columns)) < len(options.columns):
        raise node.error("two of its keys name the same column. Give each its own.")
    return options


def _template(node: Node, base: str) -> str:
    path = node.text("the path of a Jinja file")
    if "{%" in path or "{{" in path:
        raise node.error("this is a template's text. Save it in a file, and name that.")
    return absolute(path, base)


def _variables(node: Node) -> str:
    entries = node.entries("a mapping such as {enable_thinking: false}")
    for name in entries.keys() & _RESERVED:
        raise entries[name].error(f"Riffle itself gives the template `{name}`. Remove it.")
    try:
        return json.dumps({name: entries[name].plain() for name in sorted(entries)}, allow_nan=False)
    except (TypeError, ValueError):
        raise node.expected("values that JSON can hold") from None
