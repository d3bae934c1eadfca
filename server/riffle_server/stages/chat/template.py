"""Renders a chat template as Transformers does, in Jinja's sandbox, and notes where each turn went in the text.

A filter is called at the start of each round of a loop, and after the loop. It notes how much has been written, and
writes nothing, so the text is that of the template alone.
"""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, NoReturn

from jinja2 import TemplateError, nodes, pass_context
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.visitor import NodeTransformer

from riffle_server.stages.chat.turns import Turn

TODAY = datetime(2025, 1, 1)  # a resume tomorrow must give the same tokens
MAX_CHARACTERS = 1 << 28
Span = tuple[int, int]  # of characters

# With spaces, so that no template can name them.
_OUTPUT, _MARK, _GENERATION = "the output", "mark a round", "mark a generation"


class TemplateProblem(Exception):
    """What a template did with one row, as the rest of a sentence that begins with its name."""


@dataclass(slots=True)
class Rendered:
    text: str = ""
    turns: dict[int, Span] = field(default_factory=dict)  # by the turn's number: its longest round of any loop
    tagged: list[Span] = field(default_factory=list)  # what lay between generation tags


@dataclass(slots=True)
class _Output:
    numbers: dict[int, int]  # of turns, by their identity
    length: int = 0
    open_rounds: dict[int, tuple[int, int]] = field(default_factory=dict)  # by loop: the turn, and where it began
    turns: dict[int, Span] = field(default_factory=dict)
    tagged: list[tuple[int, str]] = field(default_factory=list)


class ChatTemplate:
    """Threads may share it. Raises TemplateProblem."""

    def __init__(self, source: str, variables: Mapping[str, Any]) -> None:
        sandbox = _Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, loopcontrols])
        sandbox.filters |= {"tojson": _to_json, _MARK: _mark_round, _GENERATION: _mark_generation}
        sandbox.globals |= {"raise_exception": _refuse, "strftime_now": TODAY.strftime}
        del sandbox.filters["random"], sandbox.globals["lipsum"]  # they would differ from run to run
        try:
            tree = sandbox.parse(source)
            self.has_tags = any(each.name == _GENERATION for each in tree.find_all(nodes.Filter))
            self.names = {each.name for each in tree.find_all(nodes.Name)}
            self._template = sandbox.from_string(_MarkRounds().visit(tree).set_environment(sandbox))
        except (TemplateError, RecursionError, SyntaxError) as error:
            raise TemplateProblem(f"is not valid Jinja (line {getattr(error, 'lineno', 1)}: {error})") from None
        self._variables = {"documents": None, **variables}

    def render(self, turns: Sequence[Turn], tools: list[Any] | None = None, prompting: bool = False) -> Rendered:
        output, chunks = _Output({id(turn): at for at, turn in enumerate(turns)}), []
        given = {"messages": turns, "add_generation_prompt": prompting, _OUTPUT: output}
        try:
            for chunk in self._template.generate(self._variables, tools=tools or self._variables.get("tools"), **given):
                chunks.append(chunk)
                output.length += len(chunk)
                _check_size(output.length)
        except TimeoutError:
            raise
        except Exception as error:  # whatever Python's operators and methods raise
            raise TemplateProblem(f"failed ({' '.join(str(error).split())[:300] or type(error).__name__})") from None
        text, tagged, end = "".join(chunks), [], 0
        for written, body in output.tagged:  # in a macro, the body is written later than it is made
            if (start := text.find(body, max(written, end))) < 0:
                raise TemplateProblem("changes the text of its generation tags before it writes it")
            tagged.append((start, end := start + len(body)))
        return Rendered(text, output.turns, tagged)


class _Sandbox(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset(("*", "**"))

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        """One such step can take all memory, and no time limit can interrupt it."""
        for value, times in ((left, right), (right, left)):
            if operator == "*" and isinstance(value, str | list | tuple) and isinstance(times, int):
                _check_size(len(value) * times)
        if operator == "**" and isinstance(left, int) and isinstance(right, int):
            _check_size(left.bit_length() * right << 10)
        return super().call_binop(context, operator, left, right)


class _GenerationTag(Extension):
    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return nodes.FilterBlock(body, nodes.Filter(None, _GENERATION, [], [], None, None)).set_lineno(line)


class _MarkRounds(NodeTransformer):
    def visit_For(self, loop: nodes.For) -> list[nodes.Node]:
        self.generic_visit(loop)
        if not isinstance(loop.target, nodes.Name):
            return [loop]

        def mark(item: nodes.Expr) -> nodes.Node:
            call = nodes.Filter(item, _MARK, [nodes.Const(id(loop))], [], None, None)
            return nodes.ExprStmt(call).set_lineno(loop.lineno)

        loop.body.insert(0, mark(nodes.Name(loop.target.name, "load")))
        return [loop, mark(nodes.Const(None))]


@pass_context
def _mark_round(context: Context, item: object, loop: int) -> None:
    output: _Output = context.parent[_OUTPUT]
    if ended := output.open_rounds.pop(loop, None):
        number, start = ended
        first, last = output.turns.get(number, (0, 0))
        if output.length - start > last - first:
            output.turns[number] = start, output.length
    if id(item) in output.numbers:
        output.open_rounds[loop] = output.numbers[id(item)], output.length


@pass_context
def _mark_generation(context: Context, body: str) -> str:
    output: _Output = context.parent[_OUTPUT]
    output.tagged.append((output.length, body))
    return body


def _to_json(
    value: Any, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
) -> str:
    """Jinja's own escapes HTML and sorts keys."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


def _refuse(message: str) -> NoReturn:
    raise TemplateError(message)


def _check_size(size: int) -> None:
    if size > MAX_CHARACTERS:
        _refuse(f"it makes more than the limit of {MAX_CHARACTERS:,} characters")
