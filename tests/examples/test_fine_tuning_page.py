"""Runs the job that opens docs/chat.md, with a tiny model in place of the one from the hub."""

import re
import runpy
from pathlib import Path

import pytest

pytest.importorskip("trl")

ROOT = Path(__file__).parents[2]


@pytest.mark.usefixtures("private_server")
def test_the_job_trains_for_two_epochs_and_then_has_nothing_left_to_do(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    runpy.run_path(str(ROOT / "examples" / "training" / "make_chat_data.py"))
    page = (ROOT / "docs" / "chat.md").read_text("utf-8").replace("HuggingFaceTB/SmolLM2-135M-Instruct", "./data/model")
    files = dict(re.findall(r"```\w+\n# ([\w.]+).*?\n(.*?)```", page, re.DOTALL))
    Path("chat.yaml").write_text(files["chat.yaml"].replace("4096", "512"))
    Path("data/chat.jsonl").rename("chats.jsonl")

    for trains in (True, False):
        names = {}
        exec(files["finetune.py"], names)
        with names["stream"] as stream:
            assert (stream.epoch, stream.step) == (2, 2 * len(stream))
        assert (names["trainer"].state.log_history[-1]["train_loss"] > 0) == trains
