"""Examples to token IDs and loss masks: rendered, tokenized together, and masked."""

from __future__ import annotations

import signal
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, NoReturn

import numpy as np
import pyarrow as pa

from riffle_server.stages.chat.answers import AnswerFinder
from riffle_server.stages.chat.masks import Masker
from riffle_server.stages.chat.template import ChatTemplate, Span, TemplateProblem
from riffle_server.stages.chat.turns import Example, Malformed, Turn, trained_turns
from riffle_server.stages.tokens.tokenizer import Tokenizer

MAX_SECONDS = 10  # of CPU time, to render one conversation
_USUAL_ROLES = ("system", "user", "assistant", "tool")


class Text(NamedTuple):
    """An example that is ready for the tokenizer."""

    text: str
    spans: Sequence[Span]  # what carries loss
    is_plain: bool = False  # no template has given it its special tokens


class ExampleEncoder:
    """Threads may share it. `templates` holds Jinja by name: "default", and perhaps "tool_use"."""

    def __init__(
        self, tokenizer: Tokenizer, templates: Mapping[str, str], variables: Mapping[str, Any], train_on: str
    ) -> None:
        self._tokenizer, self._train_on, self._masker = tokenizer, train_on, Masker(tokenizer)
        given = {**tokenizer.named_tokens, **variables}
        self._finders = {
            name: AnswerFinder(ChatTemplate(source, given), given.get("eos_token", ""), self._special_token_at)
            for name, source in templates.items()
        }
        if "eos_token" not in given and any("eos_token" in each.template.names for each in self._finders.values()):
            raise TemplateProblem("uses eos_token, but the tokenizer names none. Give it in `variables`")

    def render(self, example: Example, tools: list[Any] | None) -> Text:
        """Raises Malformed, TemplateProblem or TimeoutError."""
        whole, first = example
        if isinstance(whole, str):
            return Text(whole, [(0 if self._train_on == "all" else first, len(whole))], is_plain=True)
        finder = self._finders.get("tool_use" if tools and "tool_use" in self._finders else "default")
        if finder is None:
            raise TemplateProblem("does not exist, and turns need one. Name a Jinja file as `chat_template`")
        wanted = None if self._train_on == "all" else trained_turns(whole, first, self._train_on == "last")
        with _time_limit():
            rendered = finder.template.render(whole, tools)
            _check_roles(whole, rendered.text)
            spans = [(0, len(rendered.text))] if wanted is None else finder.find(rendered, whole, tools, wanted)
        if not any(start < end for start, end in spans):
            raise Malformed("no token would carry loss, as its answers are empty and have no end token")
        return Text(rendered.text, spans)

    def encode(self, texts: Sequence[Text], eos: int | None) -> tuple[pa.Array, pa.Array]:
        """The IDs and the mask of each. A plain text gets its special tokens and `eos`, unless it has them."""
        all_ids, masks = [], []
        for (text, spans, is_plain), found in zip(texts, self._tokenizer.ids_of([t.text for t in texts]), strict=True):
            ids = np.array(found, self._tokenizer.dtype)
            mask = self._masker.mask(text, ids, spans)
            if is_plain:
                before, after = self._tokenizer.around(found, eos)
                ids = np.array([*before, *found, *after], ids.dtype)
                mask = np.concatenate([np.full(len(before), self._train_on == "all"), mask, np.ones(len(after), bool)])
            all_ids.append(ids)
            masks.append(mask)
        offsets = np.cumsum([0, *map(len, all_ids)], dtype=np.int32)
        ids, mask = (pa.ListArray.from_arrays(offsets, np.concatenate(each)) for each in (all_ids, masks))
        return ids, mask

    def _special_token_at(self, text: str, at: int) -> int:
        return max((len(each) for each in self._tokenizer.special_tokens if text.startswith(each, at)), default=0)


def _check_roles(turns: list[Turn], text: str) -> None:
    """Many templates pass over a role that they do not know."""
    for at, turn in enumerate(turns):
        content = turn.get("content")
        if turn["role"] not in _USUAL_ROLES and isinstance(content, str) and content.strip() not in text:
            raise TemplateProblem(
                f"leaves out turn {at}, whose role is {turn['role'][:40]!r}. Use the roles {', '.join(_USUAL_ROLES)}"
            )


@contextmanager
def _time_limit() -> Iterator[None]:
    """Only a main thread gets signals, which is where a worker process runs its calls."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    if signal.getsignal(signal.SIGVTALRM) is not _time_is_up:
        signal.signal(signal.SIGVTALRM, _time_is_up)
    signal.setitimer(signal.ITIMER_VIRTUAL, MAX_SECONDS)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)


def _time_is_up(*_: object) -> NoReturn:
    raise TimeoutError
