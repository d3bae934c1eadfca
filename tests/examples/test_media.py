"""Runs examples/media, and the examples of docs/media.md and docs/clips.md."""

import re
import runpy
import shutil
from pathlib import Path

import numpy as np
import pytest

import riffle
from tests.promises.checkers import take

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def with_data(tmp_path_factory, private_server):
    folder = tmp_path_factory.mktemp("media")
    shutil.copytree(ROOT / "examples/media", folder, dirs_exist_ok=True, ignore=shutil.ignore_patterns("data", "runs"))
    runpy.run_path(str(folder / "make_data.py"), run_name="__main__")
    return folder


@pytest.fixture(autouse=True)
def _in_the_folder(with_data, monkeypatch):
    monkeypatch.chdir(with_data)


def steps(recipe, column, count, batch_size, world_size=1, resume=None):
    """For each step the checkpoint, and every rank's samples by position."""
    ranks = []
    for rank in range(world_size):
        with riffle.Stream(recipe, batch_size, rank=rank, world_size=world_size, resume=resume) as stream:
            ranks.append(list(take(stream, count)))
    return [
        (step[0].checkpoint, {p: x.tobytes() for b in step for p, x in zip(b.position, b[column], strict=True)})
        for step in zip(*ranks, strict=True)
    ]


@pytest.mark.parametrize("script", ["class_folders.py", "speech.py", "episodes.py"])
def test_a_script_learns_and_resumes_to_the_same_weights(script, tmp_path, capsys):
    main = runpy.run_path(script)["main"]
    for run, epochs in [("unbroken", 2), ("resumed", 1), ("resumed", 2)]:
        main(tmp_path / run, epochs)
    assert capsys.readouterr().out.endswith("accuracy 1.00\n")
    with np.load(tmp_path / "unbroken/latest.npz") as unbroken, np.load(tmp_path / "resumed/latest.npz") as resumed:
        np.testing.assert_array_equal(resumed["weights"], unbroken["weights"])


def test_class_folders_resume_with_the_same_crops_on_another_number_of_ranks():
    unbroken = steps("fruit.yaml", "bytes", 16, 6, world_size=2)
    resumed = steps("fruit.yaml", "bytes", 11, 4, world_size=3, resume=unbroken[4][0])
    assert [samples for _, samples in resumed] == [samples for _, samples in unbroken[5:]]
    assert len({crop for _, samples in unbroken for crop in samples.values()}) == 2 * 96, "new crops in each pass"


def test_speech_resumes_with_the_same_waves_and_keeps_to_its_budget():
    unbroken = steps("speech.yaml", "audio", 14, 32, world_size=2)
    assert steps("speech.yaml", "audio", 9, 32, world_size=2, resume=unbroken[4][0]) == unbroken[5:]
    with riffle.Stream("speech.yaml", 32) as stream:
        batches = list(stream)
    assert len({name for batch in batches for name in batch["audio_filepath"]}) == 96
    assert len({len(batch["audio"]) for batch in batches}) >= 3
    for batch in batches:
        waves, is_real = batch.padded("audio")
        assert waves.dtype == np.float32 and waves.size <= 8 * 16_000
        assert is_real.sum(axis=1).tolist() == (batch["duration"] * 16_000).round().tolist()


def test_episodes_resume_with_the_same_clips_and_crops_on_another_number_of_ranks():
    unbroken = steps("episodes.yaml", "frames", 16, 6, world_size=2)
    resumed = steps("episodes.yaml", "frames", 11, 4, world_size=3, resume=unbroken[4][0])
    assert [samples for _, samples in resumed] == [samples for _, samples in unbroken[5:]]
    with riffle.Stream("episodes.yaml", 1) as stream:
        assert len({clip for _, each in unbroken for clip in each.values()}) > len(stream), "new crops in each pass"


def test_no_clip_leaves_its_episode_and_no_episode_lies_in_two_splits():
    episodes = {}
    for split in ("train", "validation"):
        with riffle.Stream("episodes.yaml", 1000, split=split, evaluation=True) as stream:
            [batch] = stream
        for episode, frames in zip(batch["episode"][:, 0], batch["frame"], strict=True):
            first = int(Path(frames[0]).stem.partition("-")[2])
            assert frames == [f"frames/{episode}-{step}.png" for step in range(first, first + 4)]
        episodes[split] = set(batch["episode"].ravel().tolist())
    assert sorted([*episodes["train"], *episodes["validation"]]) == list(range(16))


def run_guide(page):
    scope = {}
    for language, code in re.findall(r"```(yaml|python)\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL):
        if language == "yaml":
            Path(re.match(r"# (\S+)", code)[1]).write_text(code)
        else:
            exec(code, scope)
    return scope


def test_the_guides_run():
    scope = run_guide("clips.md")
    assert scope["frames"].shape[1:] == (4, 32, 32, 3) and scope["actions"].dtype == np.float32
    scope = run_guide("media.md")
    assert scope["waves"].shape == scope["is_real"].shape
    with riffle.Stream("photos.yaml", 1) as stream:
        assert 0 < len(scope["held_out"]) == 96 - len(stream)
        assert scope["images"].shape == (len(stream) % 32 or 32, 224, 224, 3), "the last batch"
