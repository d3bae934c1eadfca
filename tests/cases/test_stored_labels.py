"""What a row says about which of its tokens are real or count is kept, or there is a warning."""

import pytest

from tests.cases.streams import in_order, recipe_of, unpadded, write_jsonl
from tests.cases.test_tokenizing import write_tokenizer

PACK = {"length": 8, "eos": False}
ROW = {"text": "w5 w6 w7", "input_ids": [2, 3, 4]}


@pytest.fixture
def read(tmp_path, caplog):
    """The samples of a source of one row, and the warnings."""

    def run(row, source=None, **settings):
        caplog.clear()
        if settings.get("tokenize"):
            settings["tokenize"] = {"tokenizer": write_tokenizer(tmp_path / "tokenizer.json")}
        path = write_jsonl(tmp_path / f"{len(list(tmp_path.iterdir()))}.jsonl", [row])
        return in_order(recipe_of(path, source, **settings)), caplog.text

    return run


@pytest.mark.parametrize("pack", [PACK, None])
@pytest.mark.parametrize("name", ["labels", "loss_mask", "attention_mask", "completion_mask"])
def test_tokenizing_again_warns_of_what_described_the_stored_tokens(read, name, pack):
    _, warnings = read(ROW | {name: [0, 1, 1]}, tokenize=True, pack=pack)
    assert f"the stored '{name}'. Set `tokenize: false` in the source" in warnings


def test_either_fix_ends_that_warning(read):
    row = ROW | {"labels": [-100, 3, 4]}
    stored, warnings = read(row, {"tokenize": False}, tokenize=True, pack=PACK)
    assert (unpadded(stored, "labels"), warnings) == ([-100, 3, 4], "")
    made, warnings = read(row, {"columns": ["text"]}, tokenize=True, pack=PACK)
    assert (unpadded(made), warnings) == ([5, 6, 7], "")


def test_the_classes_of_a_text_are_not_taken_for_labels_of_tokens(read):
    [sample], warnings = read({"text": "w5", "labels": [0, 1]}, tokenize=True)
    assert (list(sample["labels"]), warnings) == ([0, 1], "")


@pytest.mark.parametrize("name", ["attention_mask", "completion_mask", "assistant_masks"])
def test_a_mask_that_the_loss_ignores_warns_with_a_fix_that_applies_it(read, name):
    row = ROW | {name: [1, 1, 0]}
    assert f"`columns: [input_ids, {{loss_mask: {name}}}]`" in read(row, pack=PACK)[1]
    samples, warnings = read(row, {"columns": ["input_ids", {"loss_mask": name}]}, pack=PACK)
    assert (unpadded(samples, "loss_mask"), warnings) == ([True, True, False], "")


def test_an_attention_mask_of_ones_needs_no_warning(read):
    assert read(ROW | {"attention_mask": [1, 1, 1]}, pack=PACK)[1] == ""


@pytest.mark.parametrize("stored", [{"attention_mask": [1, 0]}, {"segment_ids": [1, 2, 0]}])
def test_a_mask_that_packing_leaves_out_warns(read, stored):
    assert f"column '{next(iter(stored))}' is left out" in read(ROW | stored, pack=PACK)[1]
