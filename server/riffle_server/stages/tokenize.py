"""`tokenize` turns a column of text into token IDs. The scan keeps them in the cache."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache

import pyarrow as pa

from riffle_server.recipe.node import Node
from riffle_server.recipe.paths import absolute, is_on_disk, is_url
from riffle_server.recipe.settings import Scope
from riffle_server.recipe.values import Recipe, Source
from riffle_server.stages.base import BlockStage, Context, Loaded
from riffle_server.stages.columns import ColumnsStage
from riffle_server.stages.pack import TOKEN_LABELS, PackStage
from riffle_server.stages.packer import is_number_list
from riffle_server.stages.rows import TOKENS, Rows
from riffle_server.stages.template import TemplateStage
from riffle_server.stages.tokenizer import Tokenizer
from riffle_server.stages.tokenizer_files import read_tokenizer


@dataclass(frozen=True, slots=True)
class Tokenize:
    tokenizer: str  # an absolute path or URL, or a hub name
    column: str = "text"
    special_tokens: bool = False  # add what the tokenizer adds to plain text, such as BOS
    states_special_tokens: bool = field(default=False, compare=False)


class TokenizeStage(BlockStage[Tokenize]):
    key = "tokenize"
    level = "any"
    needs_worker = True

    @staticmethod
    def parse(node: Node, scope: Scope) -> Tokenize | None:
        if node.is_off:
            return None
        fields = node.fields(
            ("tokenizer", "column", "special_tokens"), "{tokenizer: FILE or HUB NAME, column: text}", ("tokenizer",)
        )
        tokenizer = fields["tokenizer"].text("a tokenizer.json file or a hub name")
        path = absolute(tokenizer, scope.base)
        if tokenizer.lower().endswith(".json") or tokenizer[0] in "./~" or is_url(tokenizer) or is_on_disk(path):
            tokenizer = path
        column, special = fields.given("column"), fields.given("special_tokens")
        name = column.text("the name of a column") if column else "text"
        return Tokenize(tokenizer, name, bool(special and special.flag()), special is not None)

    @staticmethod
    def without_paths(options: Tokenize) -> Tokenize:
        return replace(options, tokenizer="")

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
        def load(name: str, special_tokens: bool, as_released: bool) -> Loaded:
            files = read_tokenizer(name, storage[name], as_released)
            tokenizer = Tokenizer(files, special_tokens, packs_eos, as_released)
            return Loaded(tokenizer, (tokenizer.digest, tokenizer.eos))

        return {
            each.key: load(options.tokenizer, options.special_tokens, each.as_released) for each, options in sources
        }

    @staticmethod
    def applies(options: Tokenize, source: Source, context: Context) -> bool:
        """A recipe may tokenize though some of its sources hold tokens already."""
        return _text_column(options, source) in context.schema.names or TOKENS not in context.schema.names

    def prepare(self, context: Context) -> None:
        assert self.loaded
        self._tokenizer: Tokenizer = self.loaded.value
        text = self.find_column(_text_column(self.options, self.source), context)
        if text.type not in (pa.string(), pa.large_string(), pa.null()):
            raise self.error(f"`tokenize` needs text, but column {text.name!r} holds {text.type}. Name another.")
        self.add_column(pa.field(TOKENS, self._tokenizer.type), [text.name])
        self.tokenized = (TOKENS,)
        self._warn_of_labels(context)
        self.notes += self._tokenizer.notes
        if self._tokenizer.adds and not self.options.states_special_tokens:
            self.notes.append(
                f"Tokenizer {self._tokenizer.name} adds {' and '.join(self._tokenizer.adds)} to each text, which is "
                "left out here. Set `special_tokens: true` in `tokenize` to add it, or `false` to end this warning."
            )

    def make(self, rows: Rows, names: Sequence[str]) -> Mapping[str, pa.Array]:
        [text] = self.made_from[TOKENS]
        return {TOKENS: self._tokenizer.encode(rows.columns[text].cast(pa.large_string()))}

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


def _text_column(options: Tokenize, source: Source) -> str:
    """The recipe may call it by the new name that `columns` gives it."""
    return dict(ColumnsStage.of(source) or ()).get(options.column, options.column)
