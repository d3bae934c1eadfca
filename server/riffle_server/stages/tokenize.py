"""`tokenize` turns text, conversations or pairs into token IDs. The scan keeps them in the cache."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any, NamedTuple

import pyarrow as pa

from riffle import RecipeError
from riffle_server.recipe.node import Node
from riffle_server.recipe.paths import absolute, is_on_disk, is_url
from riffle_server.recipe.settings import Scope
from riffle_server.recipe.values import Recipe, Source
from riffle_server.stages.base import BlockStage, Context, Loaded
from riffle_server.stages.chat.options import CHAT_KEYS, Chat, parse_chat
from riffle_server.stages.columns import ColumnsStage
from riffle_server.stages.fields import find_field
from riffle_server.stages.pack import TOKEN_LABELS, PackStage
from riffle_server.stages.rows import TOKENS, Rows
from riffle_server.stages.template import TemplateStage
from riffle_server.stages.tokens.packer import is_number_list
from riffle_server.stages.tokens.tokenizer import Tokenizer
from riffle_server.stages.tokens.tokenizer_files import INSTALL, read_template, read_tokenizer
from riffle_server.storage.secrets import redact_path

if TYPE_CHECKING:
    from riffle_server.stages.chat.columns import ChatColumns

_USUAL_CHAT_COLUMNS = ("messages", "conversations", "conversation")


@dataclass(frozen=True, slots=True)
class Tokenize:
    tokenizer: str  # an absolute path or URL, or a hub name
    column: str = "text"
    special_tokens: bool = False  # add what the tokenizer adds to plain text, such as BOS
    states_special_tokens: bool = field(default=False, compare=False)
    chat: Chat | None = None  # in place of `column`


class TokenizerAndTemplates(NamedTuple):
    tokenizer: Tokenizer
    templates: tuple[tuple[str, str], ...]  # Jinja, by name


class TokenizeStage(BlockStage[Tokenize]):
    key = "tokenize"
    level = "any"
    needs_worker = True

    @staticmethod
    def parse(node: Node, scope: Scope) -> Tokenize | None:
        if node.is_off:
            return None
        keys = ("tokenizer", "column", "special_tokens", *CHAT_KEYS)
        fields = node.fields(keys, "{tokenizer: FILE or HUB NAME, column: text}", ("tokenizer",))
        tokenizer = fields["tokenizer"].text("a tokenizer.json file or a hub name")
        path = absolute(tokenizer, scope.base)
        if tokenizer.lower().endswith(".json") or tokenizer[0] in "./~" or is_url(tokenizer) or is_on_disk(path):
            tokenizer = path
        column, special = fields.given("column"), fields.given("special_tokens")
        name = column.text("the name of a column") if column else "text"
        chat = parse_chat(node, fields, scope.base)
        return Tokenize(tokenizer, name, bool(special and special.flag()), special is not None, chat)

    @staticmethod
    def without_paths(options: Tokenize) -> Tokenize:
        return replace(options, tokenizer="", chat=options.chat and replace(options.chat, template=""))

    @classmethod
    def settings(cls, options: Tokenize, source: Source) -> object:
        first = options.column, TemplateStage.of(source) or ()  # all that checkpoints of release 1.0 hold
        return first if options == Tokenize(options.tokenizer, options.column) else (*first, cls.without_paths(options))

    @classmethod
    def load(cls, recipe: Recipe) -> Mapping[str, Loaded]:
        sources = [(source, options) for source in recipe.sources if (options := cls.of(source))]
        storage = {options.tokenizer: source.storage for source, options in sources}
        packs_eos = recipe.pack is not None and recipe.pack.eos is not False

        @cache
        def tokenizer_of(name: str, special_tokens: bool, as_released: bool, for_chat: bool) -> Tokenizer:
            files = read_tokenizer(name, storage[name], as_released, for_chat)
            return Tokenizer(files, special_tokens, packs_eos, as_released)

        def load(source: Source, options: Tokenize) -> Loaded:
            chat = options.chat
            tokenizer = tokenizer_of(options.tokenizer, options.special_tokens, source.as_released, chat is not None)
            templates, digest = tokenizer.files.templates, (tokenizer.digest, tokenizer.eos)
            if chat and chat.template:
                templates = (("default", read_template(chat.template, source.storage)),)
            lines = [(name, text.splitlines()) for name, text in templates]  # Jinja too takes all line ends for one
            of_chat = (lines, tokenizer.named_tokens, recipe.pack and recipe.pack.eos) if chat else ()
            return Loaded(TokenizerAndTemplates(tokenizer, templates), (*digest, *of_chat))

        return {source.key: load(source, options) for source, options in sources}

    @staticmethod
    def applies(options: Tokenize, source: Source, context: Context) -> bool:
        """A recipe may tokenize though some of its sources hold tokens already."""
        name = _stored_name(options.chat.columns[0] if options.chat else options.column, source)
        names = context.schema.names
        return name in names or TOKENS not in names or find_field(name, context.schema, context.survey) is not None

    def prepare(self, context: Context) -> None:
        assert self.loaded
        self.tokenizer: Tokenizer = self.loaded.value.tokenizer
        self._chat = self._prepare_chat(self.options.chat, context) if self.options.chat else None
        if self._chat:
            made, read = self._chat.made(), [each.name for each in self._chat.fields.values()]
        else:
            text = self.find_column(_stored_name(self.options.column, self.source), context, self._for_turns(context))
            if text.type not in (pa.string(), pa.large_string(), pa.null()):
                fix = f"For turns, write `chat: {text.name}`" if pa.types.is_nested(text.type) else "Name another"
                raise self.error(f"`tokenize` needs text, but column {text.name!r} holds {text.type}. {fix}.")
            made, read = [pa.field(TOKENS, self.tokenizer.type)], [text.name]
        for each in made:
            self.add_column(each, read)
        self.tokenized = tuple(each.name for each in made)
        self._warn_of_labels(context)
        self.notes += self.tokenizer.notes
        has_text = not self._chat or self._chat.holds_text()
        if self.tokenizer.adds and has_text and not self.options.states_special_tokens:
            self.notes.append(
                f"Tokenizer {self.tokenizer.name} adds {' and '.join(self.tokenizer.adds)} to each text, which is "
                "left out here. Set `special_tokens: true` in `tokenize` to add it, or `false` to end this warning."
            )

    def make(self, rows: Rows, names: Sequence[str]) -> Mapping[str, pa.Array]:
        if self._chat:
            return self._chat.make(rows)
        [text] = self.made_from[TOKENS]
        return {TOKENS: self.tokenizer.encode(rows.columns[text].cast(pa.large_string()))}

    def _for_turns(self, context: Context) -> str:
        """A fix for a missing column of text, if the source seems to hold conversations."""
        names, turns = context.schema.names, [each.name for each in context.schema if _looks_like_turns(each)]
        if not turns:
            return ""
        keys = {"chat": next((name for name in turns if name in _USUAL_CHAT_COLUMNS), turns[0])}
        for answers in (("completion",), ("chosen", "rejected")):
            if keys.get("chat") in ("prompt", *answers) and set(answers) <= set(names):
                keys = {name: name for name in ("prompt", *answers) if name in names}
        written = ", ".join(f"{key}: {name}" for key, name in keys.items())
        return (
            f"For turns, write `{written}` in `tokenize`{', in place of `column`' * (self.options.column != 'text')}."
        )

    def _prepare_chat(self, chat: Chat, context: Context) -> ChatColumns:
        if find_spec("jinja2") is None:
            raise RecipeError(INSTALL)
        from riffle_server.stages.chat.columns import ChatColumns

        assert self.loaded
        pack = PackStage.of(self.source)
        if pack and chat.chosen:
            raise self.error("the two answers of a pair must stay together, so they cannot be packed. Remove `pack`.")
        fields = {name: self._find_as_written(_stored_name(name, self.source), context) for name in chat.columns}
        stated = pack.eos if pack else None
        eos = None if stated is False else self.tokenizer.eos if stated is None else stated
        name = f"the chat template {redact_path(chat.template) or f'of {self.tokenizer.name}'}"
        columns = ChatColumns(chat, self.tokenizer, name, self.loaded.value.templates, eos, fields)
        if eos is None and stated is not False and columns.holds_text():
            raise self.error(
                f"tokenizer {self.tokenizer.name} names no token to end an answer with. Give it an `eos_token` in "
                "tokenizer_config.json."
            )
        columns.check_template()
        return columns

    def _find_as_written(self, name: str, context: Context) -> pa.Field:
        """Turns within JSON text stay text, since one type for all rows would add keys and decimals to them."""
        found = self.find_column(name, context)
        if name in self.nested and self.nested[name].in_json:
            self.nested[name] = replace(self.nested[name], type=pa.string())
            return found.with_type(pa.string())
        return found

    def _warn_of_labels(self, context: Context) -> None:
        """What rows say about their stored tokens does not fit new ones."""
        lists = [each.name for each in context.schema if is_number_list(each.type) and each.name not in self.made_from]
        kept = ColumnsStage.of(self.source) or zip(lists, lists, strict=True)
        names = [repr(old) for new, old in kept if old in lists and (new in TOKEN_LABELS or old in TOKEN_LABELS)]
        is_packed, has_tokens = PackStage.of(self.source), TOKENS in context.schema.names
        if names and (is_packed or has_tokens):
            fate = "`pack` leaves out" if is_packed else "they may not fit"
            keep = "Set `tokenize: false` in the source to keep its stored tokens and labels. " * has_tokens
            self.warn(
                f"`tokenize` makes new tokens, so {fate} the stored {' and '.join(names)}. {keep}"
                "To end this warning, list only the other columns in `columns`."
            )


def _looks_like_turns(column: pa.Field) -> bool:
    """Turns that are stored as JSON text have only their column's name to show it."""
    item = getattr(column.type, "value_type", column.type)
    has_speaker = pa.types.is_struct(item) and any(each.name in ("role", "from") for each in item)
    return has_speaker or column.name in _USUAL_CHAT_COLUMNS


def _stored_name(column: str, source: Source) -> str:
    """The recipe may call a column by the new name that `columns` gives it."""
    return dict(ColumnsStage.of(source) or ()).get(column, column)


def with_turns_as_json(options: Mapping[str, Any], format_name: str, source: Source) -> Mapping[str, Any]:
    """Turns and tools in JSON files are read as they were written: a template writes out every key and decimal."""
    chat = (tokenize := TokenizeStage.of(source)) and tokenize.chat
    implied = [_stored_name(name, source) for name in (chat.chat, chat.tools) if name] if chat else []
    if not implied or format_name not in ("json", "jsonl"):
        return options
    implied += [name.partition(".")[0] for name in implied if "." in name]
    stated = options.get("as_json", [])
    return {**options, "as_json": [*(stated if isinstance(stated, list) else [stated]), *implied]}
