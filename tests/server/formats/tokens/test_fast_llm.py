import pytest

from riffle import DataError
from riffle_server.formats.tokens.fast_llm import FastLlm
from tests.support.format_reading import read_table, shard_at
from tests.support.token_files import write_fast_llm

FORMAT = FastLlm()


@pytest.fixture
def path(tmp_path):
    return write_fast_llm(tmp_path / "a.fast_llm_dataset", [[1, 2, 3, 4], [5]], "int32", spans=[[(1, 3)], []])


def test_the_loss_does_not_count_within_a_span(path):
    assert read_table(FORMAT, path).to_pydict() == {
        "input_ids": [[1, 2, 3, 4], [5]],
        "loss_mask": [[True, False, False, True], [True]],
    }


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (b"fast_llm", b"slow_llm", "does not start as"),
        (b'"int32"', b'"float"', "not an integer type"),
        (b'"int32"', b'"int64"', "has 64 bytes, but its counts call for 84"),
        (b'"num_tokens": 5', b'"num_tokens":-5', "num_tokens"),
        (b'{"tokens"', b'["tokens"', "not a JSON object"),
        (b"token end", b"token xyz", "not where its description says"),
    ],
)
def test_a_description_that_does_not_fit_the_file_is_refused(path, old, new, message):
    path.write_bytes(path.read_bytes().replace(old, new))
    with pytest.raises(DataError, match=f"{path.name}.*{message}"):
        FORMAT.scan(shard_at(FORMAT, path))
