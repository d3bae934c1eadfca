"""Runs the recipes of docs/migrating.md."""

import json
import re
from collections import Counter
from pathlib import Path

import pytest

import riffle
from tests.support.token_files import write_megatron

PAGE = Path(__file__).resolve().parents[2] / "docs" / "migrating.md"
INTERLEAVED, PROPORTION, REPEAT, BLEND = re.findall(r"```yaml\n(.*?)```", PAGE.read_text(), re.DOTALL)


@pytest.fixture
def stream_of(tmp_path, private_server):
    for token, name in enumerate(["web", "code"], 1):
        (tmp_path / name).mkdir()
        (tmp_path / name / "part.jsonl").write_text("".join(json.dumps({"id": row}) + "\n" for row in range(100)))
        write_megatron(tmp_path / f"{name}_text_document", [[token] * 20] * 1000)

    def open_stream(recipe, batch_size):
        (tmp_path / "recipe.yaml").write_text(recipe)
        return riffle.Stream(tmp_path / "recipe.yaml", batch_size)

    return open_stream


@pytest.mark.parametrize(
    ("recipe", "web", "code"), [(INTERLEAVED, 300, 100), (PROPORTION, 300, 100), (REPEAT, 100, 300)]
)
def test_an_epoch_has_the_counts_that_the_other_loader_gives(stream_of, recipe, web, code):
    counts = Counter(source for batch in stream_of(recipe, 50) for source in batch.source)
    assert counts == pytest.approx({"web": web, "code": code}, rel=0.15)


def test_a_blend_shares_out_tokens(stream_of):
    batch = next(iter(stream_of(BLEND, 512)))
    assert batch["input_ids"].shape == batch["labels"].shape == (512, 16)
    assert (batch["input_ids"] == 1).mean() == pytest.approx(0.75, abs=0.01)
