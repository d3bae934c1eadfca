"""From raw text to tokens, and the cache that makes it happen once."""

import json
import random
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import riffle
from tests.cases.streams import (
    batches,
    column,
    in_order,
    recipe_of,
    rows,
    segments,
    unpadded,
    write,
    write_jsonl,
)
from tests.support.servers import ServerProcess, write_recipe
from tests.support.token_files import write_megatron

tokenizers = pytest.importorskip("tokenizers")

GPT2 = "openai-community/gpt2"
EOS = 1


def write_tokenizer(path, words=100, eos="<eos>"):
    """The word "w7" is token 7. The added token "<wide>" comes after all words."""
    vocabulary = {"?": 0, eos: EOS} | {f"w{number}": number for number in range(2, words)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, unk_token="?"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer.add_tokens(["<wide>"])
    tokenizer.enable_truncation(3)  # as saved tokenizers often have it
    tokenizer.enable_padding(length=3)
    return str(write(path, tokenizer.to_str()))


def text_of(ids):
    return " ".join(f"w{number}" for number in ids)


@pytest.fixture
def tokenize(tmp_path):
    return {"tokenizer": write_tokenizer(tmp_path / "tiny" / "tokenizer.json")}


def test_gsm8k_and_shakespeare_give_the_tokens_of_gpt2(shared_data):
    hub = pytest.importorskip("huggingface_hub")
    try:
        tokenizer = tokenizers.Tokenizer.from_file(hub.hf_hub_download(GPT2, "tokenizer.json"))
    except OSError as error:
        pytest.skip(f"the Hugging Face hub is out of reach: {error}")
    math, [plays] = shared_data / "nlp" / "gsm8k", (shared_data / "text" / "tinyshakespeare").glob("*.txt")
    recipe = {
        "sources": [
            {"name": "math", "path": str(math), "template": {"text": "{question}\n{answer}"}},
            {"name": "plays", "path": str(plays), "format": {"name": "text", "by": "file"}},
        ],
        "tokenize": {"tokenizer": GPT2},
        "pack": {"length": 1024},
    }
    problems = map(json.loads, (math / "train.jsonl").read_text("utf-8").rstrip("\n").split("\n"))
    texts = [*(f"{each['question']}\n{each['answer']}" for each in problems), plays.read_text("utf-8")]
    expected = [token for encoding in tokenizer.encode_batch_fast(texts) for token in [*encoding.ids, 50256]]

    found = batches(recipe, 64, evaluation=True)
    assert [token for batch in found for token in batch["input_ids"][batch["loss_mask"]].tolist()] == expected


def test_unpacked_rows_keep_their_columns_and_gain_their_tokens(tmp_path, tokenize):
    given = [{"text": text_of([2, 3, 4, 5, 6]), "n": 0}, {"text": None, "n": 1}, {"text": "", "n": 2}]
    recipe = recipe_of(write_jsonl(tmp_path / "a.jsonl", given), tokenize=tokenize)
    expected = [[2, 3, 4, 5, 6], [], []]
    assert in_order(recipe) == [row | {"input_ids": ids} for row, ids in zip(given, expected, strict=True)]


@pytest.mark.parametrize(("eos", "ending"), [({}, [EOS]), ({"eos": False}, []), ({"eos": 0}, [0])])
def test_eos_is_the_tokenizers_unless_the_recipe_says_otherwise(tmp_path, tokenize, eos, ending):
    text, tokens = write(tmp_path / "a.txt", "w2 w3\nw4\n"), write_megatron(tmp_path / "b", [[5]])
    recipe = {"sources": [str(text), str(tokens)], "tokenize": tokenize, "pack": {"length": 8, **eos}}

    from_text, from_tokens = map(segments, in_order(recipe))

    assert from_text == [[2, 3, *ending], [4, *ending]]
    assert from_tokens == [[5, 0] if ending == [0] else [5]]


def test_ids_past_16_bits_and_added_tokens_arrive_unchanged(tmp_path):
    tokenize = {"tokenizer": write_tokenizer(tmp_path / "wide.json", words=120_000)}
    path = write(tmp_path / "a.txt", "w65536 w119999 <wide>")
    assert unpadded(rows(recipe_of(path, tokenize=tokenize, pack={"length": 8}))) == [65536, 119999, 120000, EOS]


def test_splits_and_where_come_before_tokenizing(tmp_path, tokenize):
    path = write_jsonl(tmp_path / "a.jsonl", [{"n": n, "text": text_of([n, n])} for n in range(2, 100)])
    source = {"where": [["n", ">", 20]], "splits": {"train": 1, "test": 1}}
    for split in ("train", "test"):
        kept = column("n", recipe_of(path, source), split=split, evaluation=True)
        packed = recipe_of(path, source | {"expect": {"tokens": 196}}, tokenize=tokenize, pack={"length": 7})
        assert unpadded(in_order(packed, split=split)) == [token for n in kept for token in (n, n, EOS)]


def test_what_cannot_be_tokenized_is_named(tmp_path, tokenize):
    write_jsonl(tmp_path / "data" / "a.jsonl", [{"text": "w2", "n": 1}])
    for settings, message in [
        ({"tokenizer": str(tmp_path / "absent.json")}, r"absent\.json does not exist"),
        ({"tokenizer": str(write(tmp_path / "other.json", "{}"))}, r"other\.json is not a tokenizer"),
        ({"tokenizer": write_tokenizer(tmp_path / "open.json", eos="x")}, "names no end-of-document token"),
        (tokenize | {"column": "n"}, "column 'n' holds int64"),
        (tokenize | {"column": "txt"}, "Did you mean 'text'"),
    ]:
        with pytest.raises(riffle.RecipeError, match=message):
            rows(recipe_of(tmp_path / "data", tokenize=settings, pack={"length": 4}))
    write_jsonl(tmp_path / "data" / "b.jsonl", [{"content": "w2"}])
    with pytest.raises(riffle.DataError, match=r"b\.jsonl has no column 'text'"):
        rows(recipe_of(tmp_path / "data", tokenize=tokenize))


@pytest.mark.parametrize("file", ["tokenizer.json", "tokenizer_config.json"])
def test_a_checkpoint_refuses_another_tokenizer_or_eos(tmp_path, tokenize, file):
    recipe = recipe_of(write(tmp_path / "a.txt", "w2 w3\n" * 9), tokenize=tokenize, pack={"length": 4})
    checkpoint = batches(recipe, 2)[0].checkpoint
    if file == "tokenizer.json":
        write_tokenizer(tmp_path / "tiny" / file, words=101)
    else:
        write(tmp_path / "tiny" / file, '{"eos_token": {"content": "w9"}}')
    with pytest.raises(riffle.CheckpointError, match="tokenizer"):
        batches(recipe, 2, resume=checkpoint)


def tokenized(folder):
    """Each entry of tokens in a cache, and what shows whether it was written again."""
    return {path: path.stat().st_ino for path in folder.glob("entries/tokens/*/*") if path.name.isalnum()}


def test_tokenizing_survives_a_kill_and_a_damaged_cache_and_is_shared(tmp_path, tokenize):
    generator = random.Random(0)
    documents = [generator.choices(range(2, 100), k=500) for _ in range(600)]
    for shard in range(30):
        write(tmp_path / "text" / f"{shard:02}.txt", "\n".join(map(text_of, documents[20 * shard : 20 * shard + 20])))
    expected = [token for document in documents for token in [*document, EOS]]
    recipe = write_recipe(tmp_path / "mix.yaml", recipe_of(tmp_path / "text", tokenize=tokenize, pack={"length": 64}))

    def read(server):
        found = batches("mix", server=riffle.Server(server.address, patience=1), evaluation=True)
        return [token for batch in found for token in batch["input_ids"][batch["loss_mask"]].tolist()]

    first, cache = ServerProcess(recipe, tmp_path / "first"), tmp_path / "first" / "cache"
    with first, ThreadPoolExecutor(1) as pool:
        reading = pool.submit(read, first)
        while len(list(cache.glob("entries/parts/*/*"))) < 12 and not reading.done():
            time.sleep(0.002)
        first.kill()
    before = tokenized(cache)

    with first:
        assert read(first) == expected
    after = tokenized(cache)
    assert len(after) == 30
    assert len(before.items() & after.items()) >= 4, "what was tokenized before the kill is kept"

    shared = {path: path.stat().st_ino for path in (first.home / "state").rglob("*") if "tokens" in path.parts}
    with ServerProcess(recipe, tmp_path / "second", "--state", first.home / "state") as second:
        assert read(second) == expected
    assert len(shared) >= 30
    assert shared == {path: path.stat().st_ino for path in shared}, "the second server tokenized nothing"

    entries = [path for path in first.home.rglob("*") if path.is_file() and {"tokens", "parts"} & set(path.parts)]
    for path in entries:
        generator.choice([path.unlink, lambda path=path: path.write_bytes(path.read_bytes()[:-9] + b"scribbled")])()
    with first:
        assert read(first) == expected
