import shutil

import pytest

import riffle
from riffle_server.catalog.runners.tasks import Progress
from riffle_server.recipe.parse import recipe_for_data
from riffle_server.service.access.recipes import ClientRecipes
from riffle_server.service.state import Resources, ServerState
from tests.server.service.helpers import eventually, open_request, status, take, write_recipes, write_rows
from tests.support.servers import write_recipe


def growing(folder, recipes, name):
    """Serves a recipe of 8 rows, and gives the function that adds 8 more."""
    write_rows(folder / name / "a.jsonl", range(8))
    write_recipe(recipes / f"{name}.yaml", {"sources": [{"path": folder / name}]})
    return lambda: write_rows(folder / name / "b.jsonl", range(8, 16))


def is_idle(server):
    return not status(server.address, stored_jobs=0)["server"]["consumers"]


def test_a_file_that_lands_while_a_rank_forks_does_not_part_the_ranks(common):
    grow = growing(common.folder, common.recipes, "forking")
    options = {"server": common.address, "world_size": 2}
    with riffle.Stream("forking", 1, rank=0, **options) as first:
        first._connection.hang_up()  # as before a fork
        eventually(lambda: is_idle(common))
        grow()
        with riffle.Stream("forking", 1, rank=1, **options) as second:
            assert sorted(take(first, 4) + take(second, 4)) == [f"web-{number}" for number in range(8)]
    eventually(lambda: is_idle(common))
    with riffle.Stream("forking", 1, rank=1, **options) as next_run:
        assert len(next_run) == 8


def test_a_rank_that_starts_again_alone_lists_the_files_again(common):
    grow = growing(common.folder, common.recipes, "again")
    for steps in (4, 8):
        with riffle.Stream("again", 1, server=common.address, rank=0, world_size=2) as stream:
            assert len(stream) == steps
        eventually(lambda: is_idle(common))
        grow()


def test_a_late_rank_takes_the_files_of_a_rank_that_reconnected_after_a_restart(tmp_path, serve):
    grow = growing(tmp_path, tmp_path / "recipes", "mix")
    server = serve(tmp_path / "recipes")
    with riffle.Stream("mix", 1, server=server.address, rank=0, world_size=2) as first:
        server.kill()
        grow()
        server.start()
        take(first, 1)
        with riffle.Stream("mix", 1, server=server.address, rank=1, world_size=2) as second:
            assert len(second) == len(first) == 4


@pytest.mark.parametrize("job", [None, "taken"])
def test_a_second_run_never_gets_the_earlier_recipe_in_silence(common, tmp_path, monkeypatch, caplog, job):
    name, options = f"rerun-{job}", {"server": common.address, "world_size": 2}
    monkeypatch.chdir(tmp_path)
    write_recipes(common.folder, name, seed=7)
    with riffle.Stream(name, 2, rank=0, job=job, **options) as running:
        old = take(running, 10)
        write_recipes(common.folder, name, seed=8)
        with riffle.Stream(name, 2, rank=0, job=job, **options) as without_a_file:
            assert take(without_a_file, 10) == old
        assert "has changed, but job" in caplog.text

        shutil.copy(common.recipes / f"{name}.yaml", tmp_path)
        if job:
            with pytest.raises(riffle.RecipeError, match="earlier version"):
                riffle.Stream(name, 2, rank=0, job=job, **options)
        else:
            with (
                riffle.Stream(name, 2, rank=0, **options) as first,
                riffle.Stream(name, 2, rank=1, **options) as second,
                riffle.Stream(name, 2, rank=0, job="fresh", **options) as fresh,
            ):
                assert take(first, 10) == take(fresh, 10) != old
                assert first._cursor.opened.job == second._cursor.opened.job != running._cursor.opened.job


def test_contents_that_were_forgotten_are_known_again_once_a_stream_is_placed_on_them(tmp_path, monkeypatch):
    write_rows(tmp_path / "a.jsonl", range(8))
    opener = ServerState(ClientRecipes(), Resources(str(tmp_path / "state"), tmp_path / "cache")).opener
    request = open_request().open
    seeker = opener._find("mix", recipe_for_data(str(tmp_path / "a.jsonl")), request, None, Progress())
    monkeypatch.setattr("riffle_server.service.jobs.opener._IDLE_SECONDS", -1)
    opener.forget_idle()
    assert not opener.snapshots()
    opener.seek("mix", seeker, request, None)
    assert len(opener.snapshots("mix")) == 1
    opener.forget_idle()
    assert not opener.snapshots()
