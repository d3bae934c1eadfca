"""Under `format: files` a row set names a row by its own file, which holds when other files come and go."""

import pytest

import riffle
from tests.cases.streams import write, write_jsonl
from tests.editing.data import checkpoint_after, samples, write_seen
from tests.support.commands import json_lines
from tests.support.servers import write_recipe


def add(folder, numbers):
    names = [f"{'cat' if number % 2 else 'dög'}/{number}.jpg" for number in numbers]
    for name in names:
        write(folder / name, name)
    return set(names)


def contents(*arguments, **options):
    return [each["bytes"].decode() for each in samples(*arguments, **options)]


@pytest.mark.parametrize("shuffle", [True, False])
def test_a_pass_goes_on_without_repeats_when_files_come_and_go(tmp_path, shuffle):
    names, keys = add(tmp_path / "pets", range(60)), {"sources": ["pets"], "shuffle": shuffle}
    recipe = write_recipe(tmp_path / "mix.yaml", keys)
    came, checkpoint = contents(recipe, 10, 2), checkpoint_after(recipe, 2, 10)
    for number, new in enumerate((range(60, 70), range(70, 75))):
        write_seen(recipe, checkpoint, tmp_path / f"{number}.jsonl")
        names |= add(tmp_path / "pets", new)
        (tmp_path / "pets" / came[number]).unlink()
        write_recipe(recipe, keys | {"seen": f"{number}.jsonl", "accept_changes": ["data"]})
        came += contents(recipe, 10, 1, resume=checkpoint)
        checkpoint = checkpoint_after(recipe, 1, 10, resume=checkpoint)
    assert sorted(came + contents(recipe, 10, resume=checkpoint)) == sorted(names)


def test_a_ban_names_files_as_explain_or_the_batch_does(tmp_path):
    names = add(tmp_path / "pets" / "train", range(20))
    add(tmp_path / "pets" / "val", range(4))
    recipe = write_recipe(tmp_path / "mix.yaml", {"sources": ["pets"]})
    first, second, third = samples(recipe, 3, 1)
    (explained,) = json_lines("explain", recipe, "--positions", 0, "--json")
    assert (explained["shard"], explained["row"]) == (str(tmp_path / "pets/train" / first["bytes"].decode()), 0)
    assert json_lines("explain", recipe, "--row", f"train/{first['bytes'].decode()}:0", "--json") == [explained]

    names |= add(tmp_path / "pets" / "train", range(20, 25))
    spellings = second["file"], f"pets/train/{third['bytes'].decode()}", "pets/val/cat/1.jpg"
    entries = [explained, *({"source": "pets", "shard": each, "row": 0} for each in spellings)]
    write_jsonl(tmp_path / "ban.jsonl", entries)
    write_recipe(recipe, {"sources": ["pets"], "ban": "ban.jsonl"})
    assert names - set(contents(recipe)) == {each["bytes"].decode() for each in (first, second, third)}
    for mistake, problem in (({"row": 1}, "has 1 rows"), ({"shard": "cat/99.jpg"}, "no shard .* such as .*jpg")):
        write_jsonl(tmp_path / "ban.jsonl", [*entries, explained | mistake])
        with pytest.raises(riffle.RecipeError, match=f"line 5: .*{problem}"):
            samples(recipe)


def test_a_file_has_the_rows_that_its_metadata_gives_it(tmp_path):
    add(tmp_path / "pets", [1, 3])
    captions = [{"file_name": f"cat/{1 + number % 2 * 2}.jpg", "id": 1 + number} for number in range(6)]
    write_jsonl(tmp_path / "pets" / "metadata.jsonl", captions)
    ban = write_jsonl(tmp_path / "ban.jsonl", [{"source": "pets", "shard": "cat/3.jpg", "row": 1, "rows": 2}])
    found = samples({"sources": [{"path": str(tmp_path / "pets"), "format": "files"}], "ban": str(ban)})
    assert sorted(each["id"] for each in found if each["valid"]) == [1, 2, 3, 5]
