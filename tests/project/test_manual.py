"""The manual names everything that users can write, its links lead somewhere, and its first examples run."""

import inspect
import json
import re
import tomllib
from pathlib import Path

import click
import pytest

import riffle
from riffle_server.cli.main import riffle as command_line
from riffle_server.formats.registry import BUILT_IN, format_class
from riffle_server.recipe import node
from riffle_server.recipe.parse import parse_recipe

ROOT = Path(__file__).resolve().parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("[a-z]*/README.md")), *sorted((ROOT / "docs").glob("*.md"))]


def missing_from(pages, names):
    """A name counts only where it is set as code."""
    text = "\n".join((ROOT / "docs" / page).read_text() for page in pages)
    code = " ".join(re.findall(r"```.*?```|`[^`]+`", text, re.DOTALL))
    return sorted(name for name in names if not re.search(rf"(?<![\w-]){re.escape(name)}(?![\w-])", code))


def examples(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


def test_a_name_that_no_page_has_is_found_missing():
    assert missing_from(["python.md"], ["batch_size", "batch_siz", "Errors"]) == ["Errors", "batch_siz"]


def test_every_recipe_key_is_in_the_reference(monkeypatch):
    keys, fields = set(), node.Node.fields

    def noting(self, known, *others, **options):
        keys.update(known)
        return fields(self, known, *others, **options)

    monkeypatch.setattr(node.Node, "fields", noting)
    source = {"path": "a", "expect": {"rows": 1}, "shuffle": {"window": "1GiB"}, "tokenize": {"tokenizer": "b"}}
    schedule = [{"at": 1, "mix": {"unimax": {"budget": 1, "max_passes": 1}}}]
    parse_recipe({"sources": [source], "schedule": schedule, "pack": {"length": 8}}, "/", "all")

    assert {"seed", "target_proportion", "too_long", "max_passes", "window", "tokenizer", "rows"} <= keys
    assert missing_from(["recipes.md"], keys) == []


def test_every_format_and_option_is_in_the_reference():
    names = {*BUILT_IN, *(option for name in BUILT_IN for option in format_class(name).option_names)}
    assert missing_from(["formats.md", "text-formats.md", "token-formats.md"], names) == []


def test_every_python_name_argument_and_error_is_in_the_reference():
    names = set(riffle.__all__)
    for kind in (riffle.Stream, riffle.Batch, riffle.Dataset, riffle.Server):
        names.update(name for name in vars(kind) if not name.startswith("_"))
    for kind in (riffle.Stream, riffle.Dataset, riffle.Server):
        names.update(inspect.signature(kind).parameters)
    assert missing_from(["python.md"], names) == []


def commands(group=command_line, prefix="riffle"):
    for name in group.list_commands(None):
        command = group.get_command(None, name)
        if isinstance(command, click.Group):
            yield from commands(command, f"{prefix} {name}")
        else:
            yield f"{prefix} {name}", command


def test_every_command_and_flag_is_in_the_reference():
    names = {name for name, _ in commands()}
    flags = {flag for _, command in commands() for each in command.params for flag in each.opts if flag[0] == "-"}
    assert missing_from(["cli.md"], names | flags) == []


def test_every_environment_variable_is_in_the_manual():
    sources = [*(ROOT / "client").rglob("*.py"), *(ROOT / "server").rglob("*.py")]
    names = {name for path in sources for name in re.findall(r"RIFFLE_[A-Z_]*[A-Z]", path.read_text())}
    assert missing_from([page.name for page in PAGES if page.parent.name == "docs"], names) == []


def test_the_readme_lists_just_the_extras_that_there_are():
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    listed = re.search(r"The extras are (.*?), as in", (ROOT / "README.md").read_text(), re.DOTALL)[1]
    assert set(re.findall(r"`([\w-]+)`", listed)) == extras.keys() - {"test", "dev"}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_to_files_and_headings(page):
    prose = re.sub(r"```.*?```|`[^`\n]+`", "", page.read_text(), flags=re.DOTALL)
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", prose):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        assert target.exists(), link
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings], link


def test_the_examples_of_the_readme_and_the_python_reference_run(tmp_path, monkeypatch, private_server):
    for name in ("web", "code"):
        (tmp_path / "data" / name).mkdir(parents=True)
        rows = (json.dumps({"text": f"{name} {number}"}) for number in range(50))
        (tmp_path / "data" / name / "part.jsonl").write_text("\n".join(rows))
    (tmp_path / "mix.yaml").write_text(*examples(ROOT / "README.md", "yaml"))
    monkeypatch.chdir(tmp_path)
    seen = []
    scope = {"saved": None, "train": seen.extend}

    for _ in range(2):
        exec(*examples(ROOT / "README.md", "python"), scope)
    assert len(seen) == 200
    assert len(set(seen)) == 100
    assert seen[:100] != seen[100:], "the second run resumes, in the next epoch"

    for example in examples(ROOT / "docs" / "python.md", "python"):
        exec(example, scope)
    assert len(scope["dataset"]) == 100


def test_the_files_that_the_map_of_the_code_names_exist():
    paths = [str(path) for top in ("client", "server", "tests") for path in (ROOT / top).rglob("*.py")]
    named = re.findall(r"`([\w/]+\.py)`", (ROOT / "docs" / "ARCHITECTURE.md").read_text())
    assert "order/window.py" in named
    assert [name for name in named if not any(path.endswith(f"/{name}") for path in paths)] == []
