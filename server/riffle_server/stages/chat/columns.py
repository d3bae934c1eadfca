"""What `tokenize` does for conversations and pairs: it reads their columns, and makes tokens and masks."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import pyarrow as pa

from riffle import DataError, RecipeError
from riffle_server.formats.base import Ambiguous
from riffle_server.formats.schema import JSON_TEXT
from riffle_server.stages.chat.encoder import MAX_SECONDS, ExampleEncoder, Text
from riffle_server.stages.chat.options import Chat
from riffle_server.stages.chat.template import TemplateProblem
from riffle_server.stages.chat.turns import Example, Malformed, parsed, read_tools, read_turns, values_of, with_prompt
from riffle_server.stages.rows import TOKENS, Rows
from riffle_server.stages.tokens.tokenizer import Tokenizer
from riffle_server.workers.pool import WorkerFailed

MASK = "loss_mask"


@dataclass(frozen=True)
class ChatColumns:
    options: Chat
    tokenizer: Tokenizer
    template_name: str  # for messages
    templates: tuple[tuple[str, str], ...]  # Jinja, by name
    eos: int | None  # ends a plain text
    fields: Mapping[str, pa.Field]  # the columns that are read, by the names that the options give them

    def made(self) -> list[pa.Field]:
        kinds = {TOKENS: self.tokenizer.type, MASK: pa.list_(pa.bool_())}
        return [pa.field(prefix + name, kind) for prefix in self.options.answers for name, kind in kinds.items()]

    def holds_text(self) -> bool:
        """Whether rows may be plain text, which no template gives its special tokens."""
        names = (self.options.prompt, *self.options.answers.values())
        return not self.options.chat and not any(pa.types.is_nested(self.fields[name].type) for name in names if name)

    def check_template(self) -> None:
        if not self.templates and not self.holds_text():
            raise RecipeError(
                f"tokenizer {self.tokenizer.name} has no chat template. Name the tokenizer of the model's instruct "
                "version, or a Jinja file as `chat_template`."
            )
        try:
            self._encoder()
        except TemplateProblem as problem:
            raise RecipeError(f"{self.template_name} {problem}.") from None

    def make(self, rows: Rows) -> dict[str, pa.Array]:
        encoder, texts = self._encoder(), []
        columns = {name: values_of(rows.columns[each.name], self._is_json(name)) for name, each in self.fields.items()}
        for number, *values in zip(rows.numbers.tolist(), *columns.values(), strict=True):
            try:
                texts.append(self._texts(encoder, dict(zip(columns, values, strict=True))))
            except Malformed as error:
                raise DataError(f"row {number:,}: {error}. Mend the row, or remove it.") from None
            except TemplateProblem as problem:  # no damage, so `on_error: skip` does not hide it
                raise Ambiguous(f"row {number:,}: {self.template_name} {problem}.") from None
            except TimeoutError:
                raise WorkerFailed(
                    f"row {number:,}: {self.template_name} took over {MAX_SECONDS} s for it. Mend the template's loops."
                ) from None
        made = [array for side in zip(*texts, strict=True) for array in encoder.encode(side, self.eos)]
        return {field.name: array for field, array in zip(self.made(), made, strict=True)}

    def _texts(self, encoder: ExampleEncoder, row: dict[str, Any]) -> list[Text]:
        options, names = self.options, list(self.options.answers.values())
        row |= {name: parsed(value or None, name) for name, value in row.items() if self._is_json(name)}
        if options.chat:
            examples = [Example(read_turns(parsed(row[options.chat], options.chat), options.chat), 0)]
        else:
            examples = with_prompt(row.get(options.prompt), [row[name] for name in names], [options.prompt, *names])
        tools = read_tools(row.get(options.tools), options.tools)
        return [encoder.render(example, tools) for example in examples]

    def _is_json(self, name: str) -> bool:
        """Text can only be JSON where turns or tools are due. Elsewhere the format must have marked it so."""
        field = self.fields[name]
        is_text = field.type in (pa.string(), pa.large_string())
        return is_text and (name in (self.options.chat, self.options.tools) or JSON_TEXT in (field.metadata or {}))

    def _encoder(self) -> ExampleEncoder:
        return _encoder(self.tokenizer, self.templates, self.options.variables, self.options.train_on)


@lru_cache(8)
def _encoder(tokenizer: Tokenizer, templates: tuple[tuple[str, str], ...], given: str, train_on: str) -> ExampleEncoder:
    """A worker gets a new copy of the stage with each call, and should compile its templates once."""
    return ExampleEncoder(tokenizer, dict(templates), json.loads(given), train_on)
