"""The IDs of AutoTokenizer. tests/project/test_packaging.py runs this file under tokenizers 0.20 and 1.x too."""

import json
import pickle

import pyarrow as pa
import pytest

import riffle
from riffle_server.stages.tokens.tokenizer import Tokenizer
from riffle_server.stages.tokens.tokenizer_files import read_tokenizer
from tests.cases.streams import column, in_order, recipe_of, unpadded, write, write_jsonl

tokenizers = pytest.importorskip("tokenizers")

BOS, EOS, A, B = 1, 2, 4, 5
FLAGS = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False}
TEXTS = ["a <think>b<end> a", "a <tool>  b", "<s>a", ""]


def write_folder(folder, template="", **side_files):
    """Letters are tokens, and so is a space. `template` is what goes around a text, such as "<s> $A"."""
    vocabulary = {text: number for number, text in enumerate(["?", "<s>", "</s>", " ", *"abdehiklnost<>"])}
    single = [
        {"Sequence": {"id": "A", "type_id": 0}} if part == "$A" else {"SpecialToken": {"id": part, "type_id": 0}}
        for part in template.split()
    ]
    special = {text: {"id": text, "ids": [vocabulary[text]], "tokens": [text]} for text in ("<s>", "</s>")}
    pair = [*single, {"Sequence": {"id": "B", "type_id": 1}}]
    processor = {"type": "TemplateProcessing", "single": single, "pair": pair, "special_tokens": special}
    definition = {
        "version": "1.0",
        "added_tokens": [{"id": vocabulary[text], "content": text, "special": True, **FLAGS} for text in special],
        "post_processor": processor if template else None,
        "model": {"type": "BPE", "vocab": vocabulary, "merges": [], "unk_token": "?"},
    }
    for name, content in {"tokenizer": definition, **side_files}.items():
        write(folder / f"{name}.json", json.dumps(content))
    return str(folder)


def added(text, **flags):
    return {"content": text, "special": False, **FLAGS, **flags}


# The side files, and then the IDs of the first two of TEXTS and the EOS.
THINK, END, TOOL = [16, 15, 8, 9, 12, 10, 17], [16, 7, 12, 6, 17], [16, 15, 13, 13, 11, 17]
SIDE_FILES = {
    "none": ({}, [A, 3, *THINK, B, *END, 3, A], [A, 3, *TOOL, 3, 3, B], EOS),
    "listed in the config": (
        {"tokenizer_config": {"added_tokens_decoder": {"19": added("<tool>", rstrip=True), "18": added("<think>")}}},
        *([A, 3, 18, B, *END, 3, A], [A, 3, 19, B], EOS),
    ),
    "named in the config": (
        {"tokenizer_config": {"eos_token": "<end>", "additional_special_tokens": ["<think>", "<tool>"]}},
        *([A, 3, 19, B, 18, 3, A], [A, 3, 20, 3, 3, B], 18),
    ),
    "in the older files": (
        {
            "special_tokens_map": {"eos_token": {"content": "<end>", **FLAGS}},
            "added_tokens": {"<end>": 19, "<think>": 18},
        },
        *([A, 3, 18, B, 19, 3, A], [A, 3, *TOOL, 3, 3, B], 19),
    ),
}


def load(name, **options):
    return Tokenizer(read_tokenizer(name, {}), **options)


def ids(tokenizer, texts):
    return tokenizer.encode(pa.array(texts, pa.string())).to_pylist()


@pytest.mark.parametrize("case", SIDE_FILES)
def test_side_files_add_their_tokens_and_name_the_eos(tmp_path, case):
    files, *expected, eos = SIDE_FILES[case]
    tokenizer = pickle.loads(pickle.dumps(load(write_folder(tmp_path, **files))))
    assert (ids(tokenizer, TEXTS[:2]), tokenizer.eos) == (expected, eos)


@pytest.mark.parametrize("template", ["", "<s> $A", "<s> $A </s>", "$A </s> </s>"])
@pytest.mark.parametrize("case", [*SIDE_FILES, "split"])
def test_the_ids_are_those_of_transformers(tmp_path, case, template):
    transformers = pytest.importorskip("transformers")
    files = {"tokenizer_config": {"split_special_tokens": True}} if case == "split" else SIDE_FILES[case][0]
    folder = write_folder(tmp_path, template, **files)
    theirs = transformers.PreTrainedTokenizerFast.from_pretrained(folder)
    for special in (False, True):
        assert ids(load(folder, special_tokens=special), TEXTS) == theirs(TEXTS, add_special_tokens=special).input_ids


@pytest.mark.parametrize("name", ["openai-community/gpt2", "google-t5/t5-small", "google-bert/bert-base-uncased"])
def test_models_on_the_hub_give_the_ids_of_auto_tokenizer(name):
    transformers = pytest.importorskip("transformers")
    try:
        theirs = transformers.AutoTokenizer.from_pretrained(name)
    except OSError as error:
        pytest.skip(f"the Hugging Face hub is out of reach: {error}")
    texts = ["Café au lait, 3.14 times.", "a<|endoftext|>b </s> [SEP] <extra_id_0> c", ""]
    ours = load(name, special_tokens=True)
    assert (ids(ours, texts), ours.notes) == (theirs(texts).input_ids, [])


def test_a_side_file_that_is_not_json_is_named(tmp_path):
    folder = write_folder(tmp_path)
    write(tmp_path / "tokenizer_config.json", "{")
    with pytest.raises(riffle.RecipeError, match=r"tokenizer_config\.json of tokenizer .* is not a JSON object"):
        load(folder)


@pytest.mark.usefixtures("private_server")
@pytest.mark.parametrize(
    ("stated", "before", "warns"),
    [({}, [], True), ({"special_tokens": False}, [], False), ({"special_tokens": True}, [BOS], False)],
)
def test_a_bos_is_added_on_request_and_never_dropped_in_silence(tmp_path, caplog, stated, before, warns):
    data = write_jsonl(tmp_path / "a.jsonl", [{"text": "ab"}, {"text": None}])
    recipe = recipe_of(data, tokenize={"tokenizer": write_folder(tmp_path / "model", "<s> $A"), **stated})
    assert column("input_ids", recipe, evaluation=True) == [[*before, A, B], []]
    assert ("adds <s> to each text" in caplog.text and "`special_tokens: true`" in caplog.text) == warns


@pytest.mark.usefixtures("private_server")
@pytest.mark.parametrize("pack", [{}, {"eos": False}])
def test_packing_and_the_tokenizer_add_one_eos_between_them(tmp_path, pack):
    tokenize = {"tokenizer": write_folder(tmp_path / "model", "<s> $A </s>"), "special_tokens": True}
    data = write_jsonl(tmp_path / "a.jsonl", [{"text": "ab"}, {"text": "b"}])
    found = in_order(recipe_of(data, tokenize=tokenize, pack={"length": 16, **pack}))
    assert unpadded(found) == [BOS, A, B, EOS, BOS, B, EOS]


@pytest.mark.usefixtures("private_server")
@pytest.mark.skipif(not tokenizers.__version__.startswith("0."), reason="release 1.0 cannot run under tokenizers 1.x")
def test_a_run_of_release_1_0_keeps_its_tokens_and_is_told_what_was_wrong(tmp_path, release, caplog):
    files, corrected, *_ = SIDE_FILES["in the older files"]
    data = write_jsonl(tmp_path / "a.jsonl", [{"text": TEXTS[0]}] * 9)
    recipe = recipe_of(data, tokenize={"tokenizer": write_folder(tmp_path / "model", **files)}, pack={"length": 20})
    first, *rest = release.read(recipe, batch_size=2)

    resume = first["checkpoint"]
    for expected in rest:  # its later checkpoints keep the reading too
        with riffle.Stream(recipe, 2, resume=resume) as stream:
            batch = next(iter(stream))
        assert batch["input_ids"].tolist() == expected["columns"]["input_ids"]
        resume = batch.checkpoint
    assert "began under Riffle 1.0" in caplog.text and "<think>" in caplog.text
    assert unpadded(in_order(recipe)) == [*corrected, 19] * 9
