"""Follows docs/editing.md from the spike to the resumed run."""

import re
import shlex
from pathlib import Path

import riffle
from tests.support.commands import run_here, write_rows

PAGE = (Path(__file__).parents[2] / "docs" / "editing.md").read_text()
SPAM = range(18, 1000, 25)


def blocks(language):
    return re.findall(rf"```{language}\n(.*?)```", PAGE, re.DOTALL)


def text_of(number):
    return f"{'buy now ' * 3}{number}" if number in SPAM else f"Page {number} of a good book"


def train(resume=None):
    batches = []
    exec(blocks("python")[0], {"riffle": riffle, "Path": Path, "train": batches.append, "resume": resume})
    return batches


def follow(console):
    command, *shown = console.removeprefix("$ riffle ").splitlines()
    command, _, file = command.partition(" >> ")
    printed = run_here(*shlex.split(command))[0]
    if file:
        with Path(file).open("a") as appended:
            appended.write(printed)
    else:
        assert printed.replace(str(Path.cwd()), "/data").split() == " ".join(shown).split()
    return printed


def test_the_page_goes_from_a_spike_to_the_resumed_run(tmp_path, monkeypatch, private_server):
    monkeypatch.chdir(tmp_path)
    rows = [{"text": text_of(number), "quality": int(number not in SPAM)} for number in range(1000)]
    write_rows(tmp_path / "web" / "part-0.jsonl", rows[:600])
    write_rows(tmp_path / "web" / "part-1.jsonl", rows[600:])
    (first, banning, filtering, _), (look, ban, seen) = blocks("yaml"), blocks("console")

    Path("mix.yaml").write_text(first)
    before, checkpoint = train(), Path("step-100.txt").read_text()
    assert re.findall("'(.*)'", follow(look)) == before[120]

    follow(ban)
    Path("mix.yaml").write_text(banning)
    assert train(checkpoint) == [*before[100:120], [], *before[121:]]

    follow(ban)  # the same rows again
    Path("ban.jsonl").write_text(Path("ban.jsonl").read_text().rstrip())  # as some editors save it
    follow(ban.replace("120", "130"))
    assert train(checkpoint) == [*before[100:120], [], *before[121:130], [], *before[131:]]
    assert re.search(r"web +8 rows +ban", run_here("plan", "mix.yaml")[0])

    follow(seen)
    Path("mix.yaml").write_text(filtering)
    left = [text for batch in before[100:] for text in batch if "buy" not in text]
    assert sorted(text for batch in train(checkpoint) for text in batch) == sorted(left)


def test_the_ramp_moves_from_a_tenth_to_a_half(tmp_path, private_server):
    for name in ("web", "math"):
        write_rows(tmp_path / name / "0.jsonl", [{"text": name}] * 1000)
    (tmp_path / "anneal.yaml").write_text(blocks("yaml")[-1])
    with riffle.Stream(tmp_path / "anneal.yaml", 100) as stream:
        shares = {}
        for step in (99, 100, 131, 162, 163, 500):
            stream.seek(step)
            shares[step] = round(stream.sources[1].share, 5)
    assert shares == {99: 0.1, 100: 0.10625, 131: 0.3, 162: 0.49375, 163: 0.5, 500: 0.5}
