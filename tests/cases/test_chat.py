"""Conversations and pairs, from files to batches."""

import json
import re
from itertools import islice
from pathlib import Path

import pytest

import riffle
from tests.cases.streams import in_order, recipe_of, rows, segments, write, write_jsonl, write_parquet
from tests.support.chat import conversations, template, write_chat_tokenizer
from tests.support.commands import run_here
from tests.support.servers import write_recipe

tokenizers = pytest.importorskip("tokenizers")

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PAGE = (Path(__file__).parents[2] / "docs" / "chat.md").read_text("utf-8")
TEMPLATE = template("alternating")


def user(text):
    return {"role": "user", "content": text}


def assistant(text):
    return {"role": "assistant", "content": text}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_chat_tokenizer(tmp_path_factory.mktemp("tokenizer"), chat_template=TEMPLATE)


@pytest.fixture(scope="module")
def marked(folder):
    """marked(row) is its text, with each token that carries loss in brackets."""
    tokenizer = tokenizers.Tokenizer.from_file(f"{folder}/tokenizer.json")

    def text(row, prefix=""):
        pairs = zip(row[f"{prefix}input_ids"], row[f"{prefix}loss_mask"], strict=True)
        return "".join(("[{}]" if loss else "{}").format(tokenizer.decode([each], False)) for each, loss in pairs)

    return lambda row, prefix="": text(row, prefix).replace("][", "")


@pytest.fixture(scope="module")
def smol():
    try:
        return pytest.importorskip("transformers").AutoTokenizer.from_pretrained(SMOL)
    except OSError as error:
        pytest.skip(f"the Hugging Face hub is out of reach: {error}")


def reference(tokenizer, data, tagged, **variables):
    options = {"chat_template": tagged, "return_assistant_tokens_mask": True, **variables}
    found = [tokenizer.apply_chat_template(row["messages"], tools=row["tools"], **options) for row in data]
    return [(each["input_ids"], list(map(bool, each["assistant_masks"]))) for each in found]


@pytest.mark.parametrize("saved", [False, True], ids=["from the hub", "as AutoTokenizer saves it"])
def test_smollm2_gives_the_ids_and_masks_of_transformers(tmp_path, smol, saved):
    """The class that AutoTokenizer picks drops a rule of tokenizer.json, which splits spaces from a digit."""
    data, name = conversations(60), str(tmp_path / "saved") if saved else SMOL
    if saved:
        smol.save_pretrained(name)
    else:
        smol = pytest.importorskip("transformers").PreTrainedTokenizerFast.from_pretrained(SMOL)
    turn = "{{'<|im_start|>' + message['role'] + '\n' + message['content'] + '<|im_end|>' + '\n'}}"
    tagged = smol.chat_template.replace(
        turn,
        "{% if message.role == 'assistant' %}{{ '<|im_start|>assistant\n' }}{% generation %}{{ message.content }}"
        "<|im_end|>{% endgeneration %}{{ '\n' }}{% else %}" + turn + "{% endif %}",
    )
    recipe = recipe_of(write_jsonl(tmp_path / "a.jsonl", data), tokenize={"tokenizer": name, "chat": "messages"})

    found = [(row["input_ids"], row["loss_mask"]) for row in in_order(recipe)]

    assert found == reference(smol, data, tagged)
    assert [ids for ids, _ in found] == [smol.apply_chat_template(row["messages"])["input_ids"] for row in data]


@pytest.mark.parametrize("within", ["", "sample."])
def test_tool_calls_in_json_reach_the_template_as_they_were_written(tmp_path, folder, within):
    data, jinja = conversations(60), write(tmp_path / "t.jinja", "\ufeff" + template("dated").replace("\n", "\r\n"))
    tokenize = {"chat": f"{within}messages", "tools": f"{within}tools", "variables": {"day": "Monday"}}
    path = write_jsonl(tmp_path / "a.jsonl", [{"sample": row} for row in data] if within else data)
    recipe = recipe_of(path, tokenize={"tokenizer": folder, "chat_template": str(jinja), **tokenize})
    tokenizer = pytest.importorskip("transformers").AutoTokenizer.from_pretrained(folder)

    found = [(row["input_ids"], row["loss_mask"]) for row in in_order(recipe)]

    assert found == reference(tokenizer, data, template("dated", tags=True), day="Monday")


TURNS = [user("Rain?"), assistant("Yes.")]
EXPECTED = "<s><|start|>user\nRain?<|end|>\n<|start|>model\n[Yes.<|end|>]\n"
STORED = {
    "structs with nulls": [TURNS[0] | {"name": "Ann"}, TURNS[1] | {"tool_calls": None}],
    "ShareGPT": [{"from": "human", "value": "Rain?"}, {"from": "gpt", "value": "Yes."}],
    "JSON text": json.dumps(TURNS),
    "each turn as JSON text": list(map(json.dumps, TURNS)),
    "a struct of lists": {"role": ["user", "assistant"], "content": ["Rain?", "Yes."]},
}


@pytest.mark.parametrize("stored", STORED.values(), ids=STORED)
def test_turns_may_be_stored_in_many_ways(tmp_path, folder, marked, stored):
    write_parquet(tmp_path / "a.parquet", {"m": [stored]})
    write_jsonl(tmp_path / "b.jsonl", [{"m": stored}])
    for name in ("a.parquet", "b.jsonl"):
        [row] = rows(recipe_of(tmp_path / name, tokenize={"tokenizer": folder, "chat": "m"}))
        assert marked(row) == EXPECTED


EARLIER = "<s><|start|>user\nHi<|end|>\n<|start|>model\nHm<|end|>\n" + EXPECTED.removeprefix("<s>")
OPENING = [user("Hi"), assistant("Hm")]


@pytest.mark.parametrize(
    ("prompt", "completion", "expected"),
    [
        ("Rain?", " Yes.", "<s>Rain?[ Yes.</s>]"),
        ("<s>Rain?", " Yes.</s>", "<s>Rain?[ Yes.</s>]"),
        ("Rain?", "", "<s>Rain?[</s>]"),
        ("Rain?", TURNS[1:], EXPECTED),
        (TURNS[:1], "Yes.", EXPECTED),
        ([*OPENING, TURNS[0]], TURNS[1:], EARLIER),
        ([*OPENING, TURNS[0]], [*OPENING, *TURNS], EARLIER),
        ("Rain?", [*OPENING, *TURNS], EARLIER),
    ],
)
def test_the_loss_is_on_the_completion(tmp_path, folder, marked, prompt, completion, expected):
    path = write_jsonl(tmp_path / "a.jsonl", [{"p": prompt, "c": completion}])
    tokenize = {"tokenizer": folder, "prompt": "p", "completion": "c", "special_tokens": True}
    [row] = rows(recipe_of(path, tokenize=tokenize, pack={"length": 64}))
    assert marked({name: segments(row, name)[0] for name in ("input_ids", "loss_mask")}) == expected


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"prompt": "Rain?", "chosen": " Yes.", "rejected": " No."}, "Rain?[ Yes.</s>]"),
        ({"chosen": "Rain?Yes.", "rejected": "Rain?No."}, "Rain?[Yes.</s>]"),
        ({"prompt": TURNS[:1], "chosen": TURNS[1:], "rejected": [assistant("No.")]}, EXPECTED),
        ({"prompt": "Rain?", "chosen": TURNS, "rejected": [TURNS[0], assistant("No.")]}, EXPECTED),
        ({"chosen": [*OPENING, *TURNS], "rejected": [*OPENING, TURNS[0], assistant("No.")]}, EARLIER),
    ],
)
def test_a_pair_has_its_loss_after_the_prompt(tmp_path, folder, marked, row, expected):
    tokenize = {"tokenizer": folder, **{name: name for name in row}}
    [found] = rows(recipe_of(write_jsonl(tmp_path / "a.jsonl", [row]), tokenize=tokenize))
    assert [marked(found, "chosen_"), marked(found, "rejected_")] == [expected, expected.replace("Yes", "No")]


@pytest.mark.parametrize(
    ("stored", "cause"),
    [
        (None, "'m' is empty"),
        ("Rain?", "not JSON"),
        ([user("Rain?")], 'no "assistant" turn'),
        ([user("Rain?"), {"role": "assistant"}], "turn 1 of 'm' has no text"),
        ([{"content": "Rain?"}], "turn 0 of 'm' has no `role`"),
        ([{"from": "narrator", "value": "Rain."}], "is from 'narrator'"),
        ([assistant("Yes.")], "the chat template of .* failed .Roles must alternate"),
    ],
)
def test_a_bad_conversation_is_an_error_that_names_its_shard_and_row(tmp_path, folder, stored, cause):
    path = write_jsonl(tmp_path / "a.jsonl", [{"m": TURNS}, {"m": TURNS}, {"m": stored}])
    with pytest.raises(riffle.DataError, match=rf"a\.jsonl: row 2: .*{cause}"):
        rows(recipe_of(path, tokenize={"tokenizer": folder, "chat": "m"}))


@pytest.mark.parametrize(
    ("tokenize", "settings", "cause"),
    [
        ({"chat": "m", "prompt": "m"}, {}, "Name the columns of one form"),
        ({"train_on": "last"}, {}, "Name the columns of one form"),
        ({"chat": "turns"}, {}, "'turns', which it lacks"),
        ({"column": "m"}, {}, "write `chat: m`"),
        ({"chat": "m", "chat_template": "{{ messages }}"}, {}, "Save it in a file"),
        ({"chat": "m", "chat_template": "/gone.jinja"}, {}, "is not a file"),
        ({"chosen": "m", "rejected": "n"}, {"pack": {"length": 64}}, "cannot be packed"),
        ({"chat": "m"}, {"pack": {"length": 64, "method": "concat", "max_documents": 2}}, "needs `method: best_fit`"),
    ],
)
def test_a_recipe_that_cannot_work_is_refused(tmp_path, folder, tokenize, settings, cause):
    path = write_jsonl(tmp_path / "a.jsonl", [{"m": TURNS, "n": TURNS}])
    with pytest.raises(riffle.RecipeError, match=cause):
        rows(recipe_of(path, tokenize={"tokenizer": folder, **tokenize}, **settings))


def test_a_tokenizer_without_a_template_is_refused(tmp_path):
    tokenize = {"tokenizer": write_chat_tokenizer(tmp_path / "base"), "chat": "m"}
    with pytest.raises(riffle.RecipeError, match="has no chat template"):
        rows(recipe_of(write_jsonl(tmp_path / "a.jsonl", [{"m": TURNS}]), tokenize=tokenize))


@pytest.fixture
def chats(tmp_path, folder):
    """A recipe without `pack`, and the IDs and mask of each of its conversations."""
    path = write_jsonl(tmp_path / "a.jsonl", conversations(80))
    recipe = recipe_of(path, tokenize={"tokenizer": folder, "chat": "messages"})
    return recipe, [(row["input_ids"], row["loss_mask"]) for row in in_order(recipe)]


def documents(sequences):
    return [pair for row in sequences for pair in zip(segments(row), segments(row, "loss_mask"), strict=True)]


def test_packing_keeps_each_conversation_whole_and_adds_no_token(chats):
    recipe, expected = chats
    assert sorted(documents(rows(recipe | {"pack": {"length": 512, "eos": 1}}))) == sorted(expected)


def test_conversations_that_are_too_long_are_counted_and_then_dropped_if_the_recipe_says_so(tmp_path, chats):
    recipe, expected = chats
    fitting = [each for each in expected if len(each[0]) <= 100]
    with pytest.raises(riffle.DataError, match=f'80 rows of source "data", {80 - len(fitting)} are too long.*drop'):
        rows(recipe | {"pack": {"length": 100}})
    recipe |= {"pack": {"length": 100, "too_long": "drop"}}

    assert sorted(documents(rows(recipe))) == sorted(fitting)
    share = sum(sum(mask) for _, mask in fitting) / sum(len(mask) for _, mask in fitting)
    plan = run_here("plan", write_recipe(tmp_path / "r.yaml", recipe))[0]
    assert f"data: {80 - len(fitting)} documents too long for a sequence; {share:.2%} of the tokens carry loss." in plan


@pytest.mark.parametrize("long", [1, 15])
def test_a_stream_warns_if_it_drops_a_notable_share(tmp_path, folder, caplog, long):
    data = [{"m": [user("Rain?"), assistant("z" * (200 if at < long else 1))]} for at in range(20)]
    keys = {"tokenize": {"tokenizer": folder, "chat": "m"}, "pack": {"length": 100, "too_long": "drop"}}
    assert len(documents(rows(recipe_of(write_jsonl(tmp_path / "a.jsonl", data), **keys)))) == 20 - long
    assert re.findall(r"`too_long: drop` leaves out (.*?),", caplog.text) == ["15 of its 20 documents (75%)"] * (
        long > 1
    )


@pytest.mark.parametrize(
    ("role", "meant"),
    [*((each, "assistant") for each in ("Assistant", "assistant ", "asistant", "gpt", "AI")), ("USER", "user")],
)
def test_a_misspelt_role_beside_a_correct_one_is_an_error(tmp_path, folder, role, meant):
    path = write_jsonl(
        tmp_path / "a.jsonl", [{"m": TURNS}, {"m": [*TURNS, user("Sure?"), user("Yes") | {"role": role}]}]
    )
    with pytest.raises(riffle.DataError, match=f"a.jsonl.*row 1: .*role '{role}', which must be written '{meant}'"):
        rows(recipe_of(path, tokenize={"tokenizer": folder, "chat": "m"}))


def test_other_roles_reach_the_template(tmp_path, folder, marked):
    turns = [{"role": role, "content": "x"} for role in ("developer", "Narrator", "ipython", "user", "assistant")]
    jinja = "{% for m in messages %}{{ m.role }}:{% generation %}{{ m.content }}{% endgeneration %}{% endfor %}"
    tokenize = {"tokenizer": folder, "chat": "m", "chat_template": str(write(tmp_path / "t.jinja", jinja))}
    [row] = rows(recipe_of(write_jsonl(tmp_path / "a.jsonl", [{"m": turns}]), tokenize=tokenize))
    assert marked(row).startswith("developer:[x]Narrator:[x]ipython:[x]")


@pytest.mark.parametrize(
    ("row", "keys"),
    [
        ({"id": 1, "dialog": TURNS}, "chat: dialog"),
        ({"messages": json.dumps(TURNS)}, "chat: messages"),
        ({"prompt": TURNS[:1], "completion": TURNS[1:]}, "prompt: prompt, completion: completion"),
        ({"chosen": TURNS, "rejected": TURNS}, "chosen: chosen, rejected: rejected"),
    ],
)
def test_turns_without_their_key_get_advice_that_works(tmp_path, folder, marked, row, keys):
    path = write_jsonl(tmp_path / "a.jsonl", [row])
    with pytest.raises(riffle.RecipeError, match=f"column 'text', which it lacks.*write `{keys}` in `tokenize`"):
        rows(recipe_of(path, tokenize={"tokenizer": folder}))
    [found] = rows(recipe_of(path, tokenize={"tokenizer": folder, **dict(re.findall(r"(\w+): (\w+)", keys))}))
    assert marked(found, "chosen_" * ("chosen" in row)) == EXPECTED


def test_max_documents_limits_a_sequence(chats):
    recipe, expected = chats
    found = rows(recipe | {"pack": {"length": 4096, "max_documents": 3}})
    assert (len(found), max(max(row["segment_ids"]) for row in found)) == (27, 3)
    assert sorted(documents(found)) == sorted(expected)


def test_plain_text_beside_conversations_keeps_its_own_packing(tmp_path, chats, folder):
    recipe, expected = chats
    text = {"path": str(write(tmp_path / "b.txt", "z" * 1000)), "tokenize": {"tokenizer": folder}}
    found = documents(rows(recipe | {"sources": [*recipe["sources"], text], "pack": {"length": 512}}))
    [first, second] = sorted((each for each in found if each not in expected), key=lambda each: -len(each[0]))
    assert (len(found), len(first[0]), len(second[0]), second[0][-1], all(first[1] + second[1])) == (
        82,
        512,
        489,
        1,
        True,
    )


def test_a_resume_refuses_another_template_but_not_one_that_has_moved(tmp_path, chats):
    recipe, _ = chats
    with riffle.Stream(recipe, 8) as stream:
        first, second = islice(stream, 2)
    checkpoint, expected = first.checkpoint, second.rows()

    def resumed(jinja, **more):
        tokenize = recipe["tokenize"] | {"chat_template": str(write(tmp_path / "t.jinja", jinja)), **more}
        with riffle.Stream(recipe | {"tokenize": tokenize}, 8, resume=checkpoint) as stream:
            return next(iter(stream)).rows()

    assert resumed(TEMPLATE) == expected
    for jinja, more in ((TEMPLATE.replace("model", "bot"), {}), (TEMPLATE, {"train_on": "last"})):
        with pytest.raises(riffle.CheckpointError):
            resumed(jinja, **more)


def test_the_examples_of_the_manual_run(tmp_path, smol):
    chat, pairs = (
        write(tmp_path / f"{at}.yaml", text) for at, text in enumerate(re.findall(r"```yaml\n(.*?)```", PAGE, re.S))
    )
    write(tmp_path / "chats.jsonl", re.search(r"```json\n(.*?)```", PAGE, re.S)[1])
    write_jsonl(tmp_path / "pairs.jsonl", [{"prompt": "Rain?", "chosen": TURNS, "rejected": TURNS}])

    assert re.search(r"```text\n(.*?)\n```", PAGE, re.S)[1] in run_here("peek", chat)[0]
    assert "rejected_loss_mask" in rows(str(pairs))[0]


@pytest.mark.parametrize("shift", [False, True])
def test_peek_marks_the_tokens_that_carry_loss(tmp_path, folder, shift):
    path, pack = write_jsonl(tmp_path / "a.jsonl", [{"m": TURNS}]), {"length": 64, "shift": shift}
    recipe = write_recipe(tmp_path / "r.yaml", recipe_of(path, tokenize={"tokenizer": folder, "chat": "m"}, pack=pack))
    shown = json.loads(run_here("peek", recipe)[0])["input_ids_text"]
    assert shown == EXPECTED.replace("[", "⟦").replace("]", "⟧")


def test_packed_conversations_resume_on_another_number_of_ranks(chats):
    recipe = chats[0] | {"pack": {"length": 200, "too_long": "drop", "max_documents": 2}}
    with riffle.Stream(recipe, 3) as stream:
        unbroken = list(islice(stream, 7))
    ranks = [rows(recipe, 1, rank=rank, world_size=2, resume=unbroken[0].checkpoint)[:9] for rank in range(2)]
    expected = [row for batch in unbroken[1:] for row in batch.rows()]
    assert [row for step in zip(*ranks, strict=True) for row in step] == expected
