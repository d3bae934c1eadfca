"""Finds the assistant's answers in a rendered conversation: the characters that the model is to write itself.

Generation tags say so. Without them, an answer is the text of the assistant's turn, less the header that the model
is prompted with, and less the whitespace after its end token. What a template does is learnt from made-up
conversations and never from data, so that a row's mask does not depend on which rows came before it.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, NamedTuple

from riffle_server.stages.chat.template import ChatTemplate, Rendered, Span, TemplateProblem
from riffle_server.stages.chat.turns import Turn, shared_length

_ADD_TAGS = (
    "Put {% generation %} and {% endgeneration %} around the assistant's answer in a copy of the template, and name "
    "that as `chat_template`"
)
_CALL = {"id": "call00001", "type": "function", "function": {"name": "f", "arguments": {"n": 1}}}
_QUESTION: Turn = {"role": "user", "content": "Riffle question"}
_ANSWER: Turn = {"role": "assistant", "content": "Riffle answer"}
_REASONING = dict.fromkeys(("reasoning_content", "thinking"), "Riffle thought")
_RESULT: Turn = {"role": "tool", "tool_call_id": _CALL["id"], "name": "f", "content": "Riffle result"}
_BEFORE: dict[str, list[Turn]] = {  # what leads up to an answer, by the role of the turn before it
    "user": [_QUESTION],
    "tool": [_QUESTION, {"role": "assistant", "content": "", "tool_calls": [_CALL]}, _RESULT],
    "assistant": [_QUESTION, {"role": "assistant", "content": "Riffle remark"}],
}
_HALF_A_TAG = re.compile(r"<[^<>\s]*\Z")  # what <think> and </think> have in common
_LATER = [{"role": "user", "content": "Riffle again"}, {"role": "assistant", "content": "Riffle last"}]


class _Habits(NamedTuple):
    """How a template writes an answer."""

    headers: list[str]  # the longest first
    has_end: bool  # or else the token that opens the next turn ends it, as in GLM
    problem: str = ""


class AnswerFinder:
    """Threads may share it. `token_at` gives the length of the special token at some place in a text, or 0."""

    def __init__(self, template: ChatTemplate, eos: str, token_at: Callable[[str, int], int]) -> None:
        self.template, self._eos, self._token_at = template, eos, token_at
        self._habits = cache(self._learn)

    def find(self, rendered: Rendered, turns: list[Turn], tools: list[Any] | None, wanted: list[int]) -> list[Span]:
        """The answers of the turns numbered `wanted`. Raises TemplateProblem."""
        answers = [at for at, turn in enumerate(turns) if turn["role"] == "assistant"]
        if self.template.has_tags and wanted == answers:
            spans = [span for span in rendered.tagged if span[0] < span[1]]
            if not spans:
                raise TemplateProblem("writes nothing between its generation tags, so no token would carry loss")
            return spans
        if self.template.has_tags and len(rendered.tagged) == len(answers):
            tagged = dict(zip(answers, rendered.tagged, strict=True))
            return [tagged[at] for at in wanted]
        if self.template.has_tags:
            ranges = [self._turn(rendered, turns, tools, at) for at in wanted]
            return [span for span in rendered.tagged if any(start <= span[0] < end for start, end in ranges)]
        return [self._answer(rendered, turns, tools, at) for at in wanted]

    def _answer(self, rendered: Rendered, turns: list[Turn], tools: list[Any] | None, at: int) -> Span:
        text, (start, end) = rendered.text, self._turn(rendered, turns, tools, at)
        before, after = (turns[each]["role"] if 0 <= each < len(turns) else "" for each in (at - 1, at + 1))
        in_parts = isinstance(turns[0].get("content"), list)
        habits = self._habits(before if before in _BEFORE else "user", in_parts)
        if problem := habits.problem or (after == "tool" and self._habits("tool", in_parts).problem):
            raise TemplateProblem(f"{problem}. {_ADD_TAGS}")
        header = next((each for each in habits.headers if text.startswith(each, start, end)), None)
        if header is not None:
            start += len(header)
        else:  # a header that changes, such as one that numbers the turns
            prompt = self.template.render(turns[:at], tools, prompting=True).text
            if not text.startswith(prompt) or not start < len(prompt) <= end:
                raise TemplateProblem(f"does not begin turn {at} as it prompts for an answer. {_ADD_TAGS}")
            start = len(prompt)
        if not habits.has_end and (length := self._token_at(text, following := _skip_space(text, end))):
            return start, following + length
        end = start + len(text[start:end].rstrip())
        if start == end and turns[at].get("content"):
            raise TemplateProblem(f"leaves out turn {at}, so it would carry no loss")
        return start, end

    def _turn(self, rendered: Rendered, turns: Sequence[Turn], tools: list[Any] | None, at: int) -> Span:
        """All that was written for a turn. If no loop shows it, it is what the turn adds to those before it."""
        if at in rendered.turns:
            return rendered.turns[at]
        before, through = (self.template.render(turns[:count], tools).text for count in (at, at + 1))
        if not rendered.text.startswith(before):  # some templates end every conversation with the EOS
            before, through = before.removesuffix(self._eos), through.removesuffix(self._eos)
        if not (rendered.text.startswith(through) and through.startswith(before)):
            raise TemplateProblem(f"rewrites earlier turns, and does not show where turn {at} lies. {_ADD_TAGS}")
        return len(before), len(through)

    def _learn(self, before: str, in_parts: bool) -> _Habits:
        """Templates may write an answer differently if it has reasoning, or is not the last turn."""
        lead, headers, has_end = _BEFORE[before], set(), True
        at, given = len(lead), _with_parts if in_parts else list
        try:
            plain, prompt = (self.template.render(given(lead), prompting=each).text for each in (False, True))
            for turns in ([*lead, _ANSWER | _REASONING], [*lead, _ANSWER], [*lead, _ANSWER, *_LATER]):
                rendered = self.template.render(shaped := given(turns))
                answers = [n for n, turn in enumerate(turns) if turn["role"] == "assistant"]
                spans = {n: self._turn(rendered, shaped, None, n) for n in answers}
                written = {n: rendered.text[start:end] for n, (start, end) in spans.items()}
                for turn in turns:
                    if turn["role"] != "assistant" and any(turn["content"] in text for text in written.values()):
                        return _Habits([], True, f"writes the {turn['role']}'s words within the assistant's turn")
                opening, found, closing = written[at].partition(_ANSWER["content"])
                if not found:
                    return _Habits([], True, "does not write an answer where the assistant's turn comes")
                has_end = bool(closing.strip())
                if plain != prompt:
                    asked = _continuation(prompt, rendered.text[: spans[at][0]], lead[-1]["content"])
                    headers |= {asked, _HALF_A_TAG.sub("", asked[: shared_length(asked, opening)])}
                elif "thinking" not in turns[at]:  # it never prompts, so its header is all that precedes an answer
                    headers.add(opening.rstrip(" "))
        except TemplateProblem as problem:
            if before != "user":  # many templates know no tools, or want the roles to alternate
                return self._habits("user", in_parts)
            return _Habits([], True, f"on a plain example, {str(problem).removesuffix(f'. {_ADD_TAGS}')}")
        return _Habits(sorted(headers, key=len, reverse=True), has_end)


def _with_parts(turns: list[Turn]) -> list[Turn]:
    return [turn | {"content": [{"type": "text", "text": turn["content"]}]} for turn in turns]


def _continuation(prompt: str, earlier: str, last_words: str) -> str:
    """What a prompt adds to the earlier turns. They are compared from their last words on."""
    tail, written = prompt.rpartition(last_words)[2], earlier.rpartition(last_words)[2]
    return tail[shared_length(tail, written) :]


def _skip_space(text: str, at: int) -> int:
    while text[at : at + 1].isspace():
        at += 1
    return at
