import itertools
import json

import pytest
import torch
import transformers

import riffle
from riffle.hf import causal_lm
from tests.frameworks.architectures import flash_attention
from tests.frameworks.documents import documents_of, llama, loss_alone, write_documents

pytestmark = pytest.mark.usefixtures("private_server")
STORED = [(), ("labels",), ("loss_mask",), ("attention_mask",), ("labels", "loss_mask", "attention_mask")]
PACKS = [
    {},
    *({"method": method, "shift": shift} for method in ("concat", "best_fit") for shift in (False, True)),
]


def batches_of(recipe, size=5, **options):
    with riffle.Stream(recipe, size, last="pad", **options) as stream:
        return list(stream)


def batch_of(tmp_path, *rows, **keys):
    (tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return batches_of({"sources": [{"path": str(tmp_path / "rows.jsonl")}], **keys}, len(rows), evaluation=True)[0]


@pytest.mark.parametrize(("stored", "pack"), list(itertools.product(STORED, PACKS)), ids=str)
def test_the_loss_is_that_of_the_documents_one_by_one(tmp_path, stored, pack):
    recipe, facts = write_documents(tmp_path, stored, **pack)
    eager, sdpa, collate = llama("eager"), llama("sdpa"), transformers.DataCollatorWithFlattening
    for batch in batches_of(recipe, 7):
        documents = documents_of([batch], facts, pack.get("shift"))
        expected = pytest.approx(loss_alone(eager, documents), abs=1e-5, rel=1e-5)
        for model, flatten in itertools.product([eager, sdpa], [False, True]):
            assert model(**causal_lm(batch, flatten)).loss.item() == expected
        with flash_attention(sdpa):
            assert sdpa(**causal_lm(batch, flatten=True)).loss.item() == expected
        if not pack.get("shift"):
            flat, theirs = (
                causal_lm(batch, True),
                collate(return_flash_attn_kwargs=True, return_seq_idx=True)(documents),
            )
            assert flat.pop("use_cache") is False
            assert {name: type(value) for name, value in flat.items()} == {n: type(v) for n, v in theirs.items()}
            torch.testing.assert_close(flat, theirs, rtol=0, atol=0)


def test_fillers_and_padding_may_lie_anywhere(tmp_path, monkeypatch):
    recipe, facts = write_documents(tmp_path, method="concat")
    batch, model = batches_of(recipe)[0], llama()
    monkeypatch.setattr(riffle.Batch, "valid", torch.tensor([False, True, False, True, True]).numpy())
    padding = batch["segment_ids"] % 2 == 1
    facts = {token: fact for token, fact in facts.items() if token not in batch["input_ids"][padding]}
    for name in ("input_ids", "position_ids", "segment_ids", "loss_mask"):
        batch[name][padding] = 0
    for flatten in (False, True):
        loss = model(**causal_lm(batch, flatten)).loss.item()
        assert loss == pytest.approx(loss_alone(model, documents_of([batch], facts)))


@pytest.mark.parametrize("keys", [{}, {"pack": {"length": 4, "shift": True}}])
def test_a_rank_with_only_fillers_gets_gradients_of_zero(tmp_path, keys):
    (tmp_path / "one.jsonl").write_text('{"input_ids": [1, 2, 3]}')
    (batch,) = batches_of({"sources": [{"path": str(tmp_path / "one.jsonl")}], **keys}, rank=1, world_size=2)
    assert not batch.valid.any()
    for flatten in (False, True):
        (model := llama())(**causal_lm(batch, flatten), num_items_in_batch=10).loss.backward()
        assert not any(weight.grad.any() for weight in model.parameters())


def test_rows_that_lack_a_mask_count_in_full(tmp_path):
    rows = {"input_ids": [5, 6, 7], "loss_mask": [0, 0, 1]}, {"input_ids": [8, 9]}, {"input_ids": []}
    assert causal_lm(batch_of(tmp_path, *rows))["labels"].tolist() == [[-100, -100, 7], [-100, 9, -100], [-100] * 3]


def test_positions_that_a_row_stores_part_its_documents(tmp_path):
    batch = batch_of(tmp_path, {"input_ids": [5, 6, 7, 8], "position_ids": [0, 1, 0, 1]})
    assert causal_lm(batch)["labels"].tolist() == [[-100, 6, -100, 8]]
    assert causal_lm(batch, flatten=True)["cu_seq_lens_q"].tolist() == [0, 2, 4]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"text": "a"}, "needs the column 'input_ids'.*tokenize"),
        ({"input_ids": [1, 2], "loss_mask": [0.5, 1]}, "weights other than 0 and 1"),
        ({"input_ids": [1, 2], "labels": [1]}, "2 tokens, but its 'labels' has 1"),
        ({"input_ids": [1, 2], "labels": [0.5, 1]}, "'labels' holds fractions"),
        ({"input_ids": [1, 2], "labels": 1}, "'labels' must hold a number for each token"),
        ({"input_ids": [1, None]}, "'input_ids' must hold a number for each token"),
    ],
)
def test_columns_that_a_causal_loss_cannot_use_are_errors(tmp_path, row, message):
    with pytest.raises(riffle.DataError, match=message):
        causal_lm(batch_of(tmp_path, row))


def test_tensors_in_place_of_the_batch_are_an_error(tmp_path):
    with pytest.raises(riffle.RecipeError, match=r"Give it the riffle\.Batch"):
        causal_lm(batch_of(tmp_path, {"input_ids": [1, 2]}).torch())
