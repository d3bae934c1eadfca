"""What the commands that ask about a run share: its checkpoint, and its recipe as it was then."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from riffle import CheckpointError
from riffle._wire.checkpoint import decode
from riffle_server.cli.reading import scan
from riffle_server.run.changes import STEPS_HEADING
from riffle_server.run.saved import Saved, as_begun, pins_for, read_checkpoint
from riffle_server.run.scanned_recipe import ScannedRecipe
from riffle_server.service.access.recipes import recipe_at
from riffle_server.service.state import Resources

HELP = "A checkpoint of the run, a file that holds one, or a Trainer's checkpoint folder or trainer_state.json."
_MOST_BYTES = 1 << 30  # trainer_state.json holds the whole log


class Given(NamedTuple):
    saved: Saved
    trainer_state: dict[str, Any] | None = None


def read_given(text: str) -> Given:
    try:
        path = Path(text) / "trainer_state.json" if Path(text).is_dir() else Path(text)
        with path.open("rb") as file:
            raw = file.read(4096)
            is_json = b"{" in raw[:16]
            raw += file.read(_MOST_BYTES if is_json else _MOST_BYTES >> 5)
    except (OSError, ValueError) as error:
        if re.fullmatch(r"\W*riffle\d+_[^./]*", text):
            return Given(read_checkpoint(decode(text)))
        if isinstance(error, FileNotFoundError) and (last := _last_saved_in(Path(text))):
            raise CheckpointError(
                f"{text} is a Trainer's output folder. Give --checkpoint one of its checkpoints, such as {last}."
            ) from None
        name, cause = getattr(error, "filename", None) or text, "cannot be read"
        cause = "does not exist" if isinstance(error, FileNotFoundError) else cause
        raise CheckpointError(
            f"the file {name[:200]!r} {cause}. Give --checkpoint a checkpoint, or a file that holds one."
        ) from None
    content = raw.decode("utf-16" if raw[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig", "replace")
    if not is_json:
        return Given(read_checkpoint(decode(content)))
    try:
        state = json.loads(content)
        if "checkpoint" in state:  # what `state_dict` gives
            return Given(read_checkpoint(decode(state["checkpoint"])))
        return Given(read_checkpoint(decode(state["stateful_callbacks"]["riffle"]["checkpoint"])), state)
    except (ValueError, LookupError, TypeError, RecursionError):
        raise CheckpointError(
            f"{path} holds no Riffle checkpoint: it is cut short, or was not saved by riffle.hf.Trainer from a stream. "
            "Give --checkpoint another."
        ) from None


def _last_saved_in(folder: Path) -> Path | None:
    saved = (state.parent for state in folder.glob("checkpoint-*/trainer_state.json"))
    return max(saved, key=lambda each: (len(each.name), each.name), default=None)


def scan_as_it_was(
    path: str, saved: Saved, split: str | None, resources: Resources, but_for_weights: bool = False
) -> ScannedRecipe:
    """The question is what the run saw, so a change that a resume would accept must not pass here."""
    recipe = replace(as_begun(recipe_at(path), saved), accept_changes=frozenset(["weights"] if but_for_weights else []))
    split, evaluation = split or saved.message.split, saved.message.evaluation
    return scan(resources.catalog(), recipe, split, evaluation, pins_for(recipe, split, evaluation, saved))


@contextmanager
def accepting_no_change() -> Iterator[None]:
    try:
        yield
    except CheckpointError as error:
        advice = "\nNo change is accepted here. Give the recipe, and its data, as it was when the checkpoint was made."
        problem = str(error).partition(STEPS_HEADING)[0]
        raise CheckpointError(problem + advice * ("accept_changes" in problem)) from None
