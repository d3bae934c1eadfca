import sys
from collections import Counter
from itertools import islice

import click
import numpy as np
import pytest

import riffle
from tests.support.commands import json_lines, numbered_source, run_here, write_rows
from tests.support.servers import write_recipe
from tests.support.token_files import write_megatron

SIZES = {"a": 900, "b": 100, "c": 25}


@pytest.fixture
def recipe(tmp_path):
    def write(sources=None, **settings):
        sources = sources or [numbered_source(tmp_path, name, rows) for name, rows in SIZES.items()]
        return write_recipe(tmp_path / "mix.yaml", {"sources": sources, **settings})

    return write


def planned(recipe, *flags):
    [plan] = json_lines("plan", recipe, "--json", *flags)
    return plan


def column(plan, key):
    return [source[key] for source in plan["sources"]]


@pytest.mark.parametrize(
    ("mix", "rates"),
    [
        ("proportional", [900, 100, 25]),
        ("equal", [1, 1, 1]),
        ("round_robin", [1, 1, 1]),
        ({"temperature": 2}, [30, 10, 5]),
        ({"temperature": 2, "cap": 400}, [20, 10, 5]),
        ({"unimax": {"budget": 600, "max_passes": 2}}, [350, 200, 50]),
    ],
)
def test_shares_and_passes_follow_the_rule(recipe, mix, rates):
    plan = planned(recipe(mix=mix), "--samples", "1e4", "--batch-size", 64)
    shares = np.array(rates) / sum(rates)

    assert column(plan, "share") == pytest.approx(shares, rel=1e-9)
    assert column(plan, "passes") == pytest.approx(shares * 10_000 / list(SIZES.values()), rel=1e-9)
    assert column(plan, "name") == list(SIZES)
    assert column(plan, "rows") == column(plan, "samples") == list(SIZES.values())
    assert (column(plan, "shards"), column(plan, "tokens"), plan["steps"]) == ([1] * 3, [None] * 3, 157)


@pytest.mark.parametrize("epoch", [500, "each_once", "first_exhausted", "all_exhausted", "endless"])
def test_the_plan_is_what_a_stream_delivers(recipe, private_server, epoch):
    path = recipe(mix="equal", epoch=epoch, schedule=[{"at": 60, "weights": {"a": 5, "b": 1, "c": 1}}])
    with riffle.Stream(path, 25) as stream:
        names = [name for batch in islice(stream, 41 if epoch == "endless" else None) for name in batch.source]
    plan, counts = planned(path), Counter(names)

    assert plan["samples"] == len(names)
    assert column(plan, "drawn") == pytest.approx(
        [counts[name] for name in SIZES], abs=0 if epoch == "each_once" else 20
    )


def test_a_budget_of_many_epochs_is_worked_out_at_once(recipe):
    plan = planned(recipe(mix="equal", epoch="each_once"), "--samples", 1025 * 10**9)

    assert column(plan, "passes") == [10**9] * 3


def test_shares_count_tokens_where_the_recipe_does(recipe, tmp_path):
    short, long = write_megatron(tmp_path / "s", [[1] * 10] * 50), write_megatron(tmp_path / "l", [[2] * 40] * 50)
    plan = planned(recipe([{"path": short, "weight": 1}, {"path": long, "weight": 1}]))

    assert (plan["by"], column(plan, "tokens")) == ("tokens", [500, 2000])
    assert (column(plan, "share"), column(plan, "drawn")) == ([0.5, 0.5], [80, 20])


def test_a_tiny_source_shows_about_2500_passes(recipe, tmp_path):
    sources = [numbered_source(tmp_path, "tiny", 20, weight=0.5), numbered_source(tmp_path, "big", 100_000, weight=0.5)]
    out, err = run_here("plan", recipe(sources))
    lines = {line.split()[0]: line.split()[1:] for line in out.splitlines() if line}

    assert lines["tiny"] == ["1", "20", "-", "20", "50.00%", "50,010", "2,500.50", "perfect"]
    assert "heavy repetition of tiny" in err
    assert "big" not in err


def test_a_sound_recipe_has_no_warning(recipe):
    assert planned(recipe(), "--batch-size", 512)["warnings"] == []


def test_a_source_that_is_never_reached_is_named(recipe):
    path = recipe(schedule=[{"at": 0, "weights": {"a": 1, "b": 1}}, {"at": 500, "mix": "equal"}])

    assert [warning.split(" in ")[0] for warning in planned(path, "--samples", 500)["warnings"]] == ["c: never reached"]
    assert planned(path, "--samples", 600)["warnings"] == []


def test_a_weak_shuffle_and_windows_that_do_not_fit_are_warned_of(recipe, tmp_path):
    np.save(tmp_path / "wide.npy", np.zeros((240, 100_000), np.uint8))

    def warnings(window, *flags):
        return "".join(planned(recipe([tmp_path / "wide.npy"], shuffle={"window": window}), *flags)["warnings"])

    assert warnings("16MiB", "--batch-size", 8) == ""
    assert "weak shuffle" in warnings("16MiB", "--batch-size", 64)
    assert "weak shuffle" in warnings("2MiB")
    assert "go to disk" in warnings("16MiB", "--memory", "8MiB")
    assert "will not fit" in warnings("16MiB", "--memory", "8MiB", "--disk", "2MiB")


def test_a_step_of_many_more_samples_than_the_window_has_blocks_is_warned_of(recipe, tmp_path):
    np.save(tmp_path / "narrow.npy", np.zeros((16 << 10, 1024), np.uint8))

    def warnings(window, batch_size):
        path = recipe([tmp_path / "narrow.npy"], shuffle={"window": window})
        return planned(path, "--batch-size", batch_size)["warnings"]

    assert warnings("8MiB", 32) == warnings("all", 512) == []
    (warning,) = warnings("8MiB", 512)
    assert "few blocks in a step" in warning and "512 samples from 8 blocks" in warning


def test_columns_that_cannot_share_a_batch_are_warned_of(recipe, tmp_path):
    sources = [write_rows(tmp_path / "x.jsonl", [{"label": 1}]), write_rows(tmp_path / "y.jsonl", [{"label": "one"}])]

    assert "single_source=True" in planned(recipe(sources))["warnings"][0]


@pytest.mark.parametrize("budget", ["0", "-3", "1.5", "nan", "inf", "1e99", "many"])
def test_a_budget_must_be_a_count(recipe, budget):
    with pytest.raises(click.BadParameter, match="whole number"):
        run_here("plan", recipe(), "--samples", budget)


def test_the_plot_names_a_few_sources_as_they_are_written(recipe, tmp_path):
    matplotlib = pytest.importorskip("matplotlib")
    sources = [numbered_source(tmp_path, f"s{number}", 1 + number) for number in range(30)]
    sources[-1]["name"] = r"_$\frac{$ <b>"
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        run_here("plan", recipe(sources), "--plot", tmp_path / "plan.svg")

    assert r">_$\frac{$ &lt;b&gt;<" in (tmp_path / "plan.svg").read_text()
    assert ">20 more<" in (tmp_path / "plan.svg").read_text()
    with pytest.raises(click.BadParameter, match=r"\.png"):
        run_here("plan", recipe(), "--plot", tmp_path / "plan.txt")


def test_a_plot_without_matplotlib_gives_the_install_command(recipe, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib.axes", None)
    monkeypatch.delitem(sys.modules, "riffle_server.cli.plot", raising=False)

    with pytest.raises(riffle.RiffleError, match=r"riffle-data\[plot\]"):
        run_here("plan", recipe(), "--plot", tmp_path / "plan.png")


def test_the_report_calls_the_drawn_counts_estimates(recipe):
    assert "drawn counts are estimates" in str(run_here("plan", recipe()))


def test_columns_are_shown_with_their_types_and_shapes(recipe, tmp_path):
    np.savez(tmp_path / "arrays.npz", image=np.zeros((4, 8, 6), np.uint8), score=np.zeros(4, np.float32))
    rows = [{"text": "a", "pair": [1, 2], "ids": [1]}, {"text": "b", "pair": [3, 4], "ids": [2, 3]}]
    paths = [tmp_path / "arrays.npz", *(write_rows(tmp_path / f"{name}.jsonl", rows) for name in "ab")]
    path = recipe([{"name": each.stem, "path": str(each)} for each in paths])

    assert run_here("plan", path)[0].split("\n\n")[-2:] == [
        "Columns of arrays:\n  image  uint8    [8, 6]\n  score  float32",
        "Columns of a, b:\n  text  string\n  pair  int64   [2]\n  ids   int64   [?]\n",
    ]
    assert planned(path)["columns"]["b"][2] == {"name": "ids", "type": "int64", "shape": [None]}
    packed = planned(recipe([str(paths[1])], pack={"length": 4, "column": "ids", "shift": True}))
    assert [(each["name"], each["shape"]) for each in packed["columns"]["a.jsonl"]] == [("input_ids", [4])]


def test_what_was_left_out_is_named_with_the_reason(recipe, tmp_path):
    write_rows(tmp_path / "data/a.jsonl", [{"id": 1}])
    (tmp_path / "data/b.jsonl").write_text('{"id": 2}\n{"id')
    (tmp_path / "data/c.dump").write_text("?")
    path = recipe([str(tmp_path / "data")], on_error="skip")
    passed_over, damaged = planned(path)["notes"]

    assert "do not seem to be data: c.dump" in passed_over
    assert "damaged shard" in damaged
    assert run_here("plan", path)[1].splitlines() == [passed_over, damaged]


def test_rows_and_columns_that_the_recipe_leaves_out_are_shown_with_its_keys(recipe, tmp_path):
    path = str(write_rows(tmp_path / "a.jsonl", [{"ids": [n], "score": n, "url": "x"} for n in range(10)]))
    chosen = {"name": "some", "path": path, "where": [["score", ">", 2]], "columns": {"link": "url"}}

    assert run_here("plan", recipe([chosen, {"name": "all", "path": path}]))[0].split("\n\n")[-1].splitlines() == [
        "Left out, and by which keys:",
        "  some  3 rows               where",
        "  some  columns: ids, score  columns",
    ]
    packed = planned(recipe([path], pack={"length": 4, "column": "ids"}))["left_out"]
    assert packed == {"a.jsonl": {"rows": 0, "rows_by": [], "columns": ["score", "url"], "columns_by": ["pack"]}}
