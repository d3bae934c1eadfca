import pytest

from riffle import RecipeError
from riffle_server.recipe.sizes import format_size, parse_size


@pytest.mark.parametrize(
    ("text", "size"),
    [
        ("4096", 4096),
        ("1GiB", 2**30),
        ("1.5 gib", 3 * 2**29),
        ("500MB", 500_000_000),
        ("4G", 2**32),
        ("2Ki", 2048),
        ("1e6", 10**6),
        ("7B", 7),
    ],
)
def test_a_size_is_read_in_its_unit(text, size):
    assert parse_size(text) == size


@pytest.mark.parametrize("text", ["", "GiB", "-1", "1.5", "1,5GiB", "1XB", "1e999", "50%", "1.2.3MB"])
def test_what_is_not_a_size_is_refused(text):
    with pytest.raises(RecipeError, match="512MiB"):
        parse_size(text)


@pytest.mark.parametrize(("size", "text"), [(0, "0B"), (1023, "1023B"), (2**20 - 1, "1MiB"), (3 * 2**29, "1.5GiB")])
def test_a_size_is_shown_in_the_largest_unit_that_it_fills(size, text):
    assert format_size(size) == text
