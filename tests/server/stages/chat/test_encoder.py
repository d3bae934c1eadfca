"""IDs and masks against those of Transformers, whose masks come from generation tags and the tokenizer's offsets."""

import pytest

from riffle_server.stages.chat import encoder as encoder_module
from riffle_server.stages.chat.encoder import ExampleEncoder
from riffle_server.stages.chat.template import TemplateProblem
from riffle_server.stages.chat.turns import Example, Malformed, read_turns
from riffle_server.stages.tokens.tokenizer import Tokenizer
from riffle_server.stages.tokens.tokenizer_files import read_tokenizer
from tests.support.chat import TEMPLATES, TOOLS, conversations, template, write_chat_tokenizer

QUESTION, ANSWER = {"role": "user", "content": "Rain?"}, {"role": "assistant", "content": "Yes."}
CALL = {"role": "assistant", "tool_calls": [{"function": {"name": "weather", "arguments": {}}}]}
RESULT = {"role": "tool", "content": "wet"}
PLAIN = "{% for turn in messages %}<|start|>{{ turn.role }}\n{{ turn.content }}<|end|>{% endfor %}"


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return {kind: write_chat_tokenizer(tmp_path_factory.mktemp(kind), kind) for kind in ("bytes", "pieces")}


@pytest.fixture(scope="module")
def tokenizer(folders):
    return Tokenizer(read_tokenizer(folders["bytes"], {}))


def encode(tokenizer, source, rows, train_on="assistant", **variables):
    encoder = ExampleEncoder(tokenizer, {"default": source}, variables, train_on)
    texts = [encoder.render(Example(read_turns(row["messages"], "m"), 0), row.get("tools")) for row in rows]
    return list(zip(*(each.to_pylist() for each in encoder.encode(texts, None)), strict=True))


def trained(tokenizer, source, turns, **options):
    [(ids, mask)] = encode(tokenizer, source, [{"messages": turns}], **options)
    return tokenizer.decode([each for each, counts in zip(ids, mask, strict=True) if counts])


@pytest.mark.parametrize("kind", ["bytes", "pieces"])
@pytest.mark.parametrize("name", TEMPLATES)
def test_ids_and_masks_are_those_of_transformers_with_tags_and_without(folders, kind, name):
    reference = pytest.importorskip("transformers").AutoTokenizer.from_pretrained(folders[kind])
    tokenizer, rows, tagged = Tokenizer(read_tokenizer(folders[kind], {})), conversations(40), template(name, True)
    expected = []
    for row in rows:
        options = {"tools": row["tools"], "return_assistant_tokens_mask": True, "day": "Monday"}
        found = reference.apply_chat_template(row["messages"], chat_template=tagged, **options)
        expected.append((found["input_ids"], list(map(bool, found["assistant_masks"]))))

    assert all(any(mask) for _, mask in expected)
    assert encode(tokenizer, tagged, rows, day="Monday") == expected
    assert encode(tokenizer, template(name), rows, day="Monday") == expected


@pytest.mark.parametrize("tags", [False, True])
@pytest.mark.parametrize(("train_on", "text"), [("assistant", "No.<|end|>Yes.<|end|>"), ("last", "Yes.<|end|>")])
def test_train_on_chooses_the_turns_and_weight_0_leaves_one_out(tokenizer, tags, train_on, text):
    turns = [QUESTION, ANSWER | {"content": "No."}, QUESTION, ANSWER, QUESTION, ANSWER | {"content": "Hm", "weight": 0}]
    assert trained(tokenizer, template("alternating", tags), turns, train_on=train_on) == text


def test_train_on_all_needs_no_answer(tokenizer):
    assert trained(tokenizer, PLAIN, [QUESTION], train_on="all") == "<|start|>user\nRain?<|end|>"


def test_a_template_that_never_prompts_keeps_its_header_out_of_the_loss(tokenizer):
    assert trained(tokenizer, PLAIN, [QUESTION, ANSWER]) == "Yes.<|end|>"


def test_without_an_end_token_the_token_that_opens_the_next_turn_ends_an_answer(tokenizer):
    source = PLAIN.replace("<|end|>", "")
    assert trained(tokenizer, source, [QUESTION, ANSWER, QUESTION, ANSWER]) == "Yes.<|start|>Yes."


def test_content_may_come_in_parts(tokenizer):
    source = PLAIN.replace("{{ turn.content }}", "{% for part in turn.content %}{{ part.text }}{% endfor %}")
    turns = [turn | {"content": [{"type": "text", "text": turn["content"]}]} for turn in (QUESTION, ANSWER)]
    assert trained(tokenizer, source, turns) == "Yes.<|end|>"
    with pytest.raises(TemplateProblem, match="does not write an answer"):
        trained(tokenizer, source, [QUESTION, ANSWER])


def test_the_date_is_fixed(tokenizer):
    assert "Today: 01 Jan 2025" in trained(tokenizer, template("dated"), [QUESTION, ANSWER], train_on="all")


def test_the_template_for_tools_serves_only_rows_that_have_some(tokenizer):
    encoder = ExampleEncoder(tokenizer, {"default": PLAIN, "tool_use": "tools" + PLAIN}, {}, "assistant")
    texts = [encoder.render(Example([QUESTION, ANSWER], 0), tools).text for tools in (None, TOOLS)]
    assert texts[1] == "tools" + texts[0]


HIDDEN_AND_REWRITTEN = (
    "{% set all = namespace(text='') %}{% for turn in messages %}"
    "{% set all.text = all.text + turn.content + ('!' if loop.last else '?') %}{% endfor %}{{ all.text }}"
)
RESULTS_IN_THE_ANSWER = PLAIN.replace("in messages", "in messages if turn.role != 'tool'").replace(
    "<|end|>", "{% if turn.tool_calls %}{{ messages[loop.index].content }}{% endif %}<|end|>"
)


@pytest.mark.parametrize(
    ("source", "turns", "cause"),
    [
        (HIDDEN_AND_REWRITTEN, [QUESTION, ANSWER, QUESTION, ANSWER], "rewrites earlier turns.*generation"),
        (RESULTS_IN_THE_ANSWER, [QUESTION, CALL, RESULT, ANSWER], "tool's words within the assistant's turn"),
        (PLAIN + "{% generation %}{% endgeneration %}", [QUESTION, ANSWER], "nothing between its generation tags"),
        (PLAIN.replace("in messages", "in messages[1:]"), [QUESTION | {"role": "human"}, ANSWER], "leaves out turn 0"),
        (template("alternating"), [QUESTION, QUESTION, ANSWER], r"failed \(Roles must alternate\)"),
        ("{{ messages.__class__.__mro__ }}", [QUESTION, ANSWER], "unsafe"),
        ("{{ messages.pop() }}", [QUESTION, ANSWER], "unsafe"),
        ("{{ 'a' * 10 ** 10 }}", [QUESTION, ANSWER], "more than the limit"),
        ("{{ 9 ** (9 ** 9) }}", [QUESTION, ANSWER], "more than the limit"),
        ("{{ messages | random }}", [QUESTION, ANSWER], "No filter named 'random'"),
        ("\n{% for %}", [QUESTION, ANSWER], "not valid Jinja .line 2"),
    ],
)
def test_where_no_right_mask_can_be_had_it_is_an_error(tokenizer, source, turns, cause):
    with pytest.raises(TemplateProblem, match=cause):
        trained(tokenizer, source, turns)


def test_a_conversation_without_an_answer_is_malformed(tokenizer):
    with pytest.raises(Malformed, match="""no "assistant" turn, only 'user', 'critic'"""):
        trained(tokenizer, PLAIN, [QUESTION, ANSWER | {"role": "critic"}])


def test_a_template_has_a_time_limit(tokenizer, monkeypatch):
    monkeypatch.setattr(encoder_module, "MAX_SECONDS", 0.05)
    endless = "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}"
    with pytest.raises(TimeoutError):
        trained(tokenizer, endless, [QUESTION, ANSWER])
