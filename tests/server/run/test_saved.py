"""A checkpoint whose checksum is right may still hold anything."""

import os
import random
from dataclasses import replace

import pytest

from riffle import CheckpointError, RecipeError
from riffle._wire import checkpoint as _checkpoint
from riffle_server.run.saved import Pin, pins_for, read_checkpoint
from tests.promises.shapes import EPOCHS, Job, random_job, random_recipe
from tests.promises.simulation import checkpoint_of, place, random_sources, run, seeker, source

ROUNDS = int(os.environ.get("PROMISE_ROUNDS", "1"))  # more for a longer search
RECIPE = {"sources": [source("a", 9), source("b", 5)]}


def forge(rng, message):
    if rng.random() < 0.05:
        del message.phase.sources[rng.randrange(len(message.phase.sources)) :]
        return
    part = rng.choice([message, message.anchor, message.phase, rng.choice(message.phase.sources)])
    name = rng.choice([field.name for field in part.DESCRIPTOR.fields if not field.message_type])
    old = getattr(part, name)
    if name == "bucket_edges":
        old[:] = rng.choice([old[1:], old[::-1], [*old, 1e9], [float("nan")], [each / 2 for each in old]])
        return
    if isinstance(old, bool):
        new = not old
    elif isinstance(old, int):
        new = rng.choice([0, 1, old + 1, abs(old - 1), old + 9, 2**31, 2**50, 2**61 - 1, 2**61, 2**63, 2**64 - 1])
    else:
        words = ["", "0", "1", "-3", "9" * 18, "9" * 30, "\N{SUPERSCRIPT TWO}", "a", *EPOCHS[2:]]
        new = rng.choice({str: words, bytes: [b"", b"x" * 99], float: [float("nan"), float("inf"), -1.0]}[type(old)])
    try:
        setattr(part, name, new)
    except ValueError:  # too large for its field
        setattr(part, name, 2**32 - 1)


@pytest.mark.parametrize("epoch", EPOCHS)
def test_a_forged_checkpoint_is_refused_or_gives_a_stream_that_resumes(epoch):
    refused = resumed = 0
    for seed in range(3 * ROUNDS):
        rng = random.Random(f"{epoch}{seed}")
        recipe, mix = random_recipe(rng, random_sources(rng), epoch=epoch)
        recipe["accept_changes"] = rng.choice([[], ["weights", "sources", "data"]])
        server, job = seeker(recipe), replace(random_job(rng, mix), last="short", workers=1)
        honest = checkpoint_of(server.seek(place(server, job), rng.randrange(25)))
        for _ in range(25):
            message = _checkpoint.decode(honest)
            for _ in range(rng.choice([1, 1, 2, 4])):
                if message.phase.sources:
                    forge(rng, message)
            try:
                stream_state = place(server, job, _checkpoint.encode(message))
                (loop,) = run(stream_state, job, 3, ranks=[0])
                (again,) = run(place(server, job, loop.batches[0].checkpoint), job, 2, ranks=[0])
                assert again.batches == loop.batches[1:], message
                assert loop.batches[0].samples[0].position == message.position
                resumed += 1
                run(server.seek(stream_state, rng.randint(0, min(message.step, 30))), job, 1, ranks=[0])
            except CheckpointError:
                refused += 1
            except RecipeError as error:
                assert "past the last position" in str(error), message
    assert refused > 10 and resumed > 10


def test_a_later_order_version_asks_for_an_upgrade():
    message = _checkpoint.decode(checkpoint_of(place(seeker(RECIPE))))
    message.order_version = 3
    with pytest.raises(CheckpointError, match="Upgrade the server"):
        read_checkpoint(message)


def test_a_position_that_its_step_cannot_have_is_refused():
    server, job = seeker(RECIPE), Job(1, 2, single_source=True)
    message = _checkpoint.decode(checkpoint_of(server.seek(place(server, job), 2)))
    message.position += 1
    with pytest.raises(CheckpointError, match="contradicts itself"):
        place(server, job, _checkpoint.encode(message))


def test_pins_name_the_snapshots_unless_the_recipe_accepts_new_data():
    server = seeker(RECIPE)
    recipe, snapshots = server.scanned_recipe.recipe, server.scanned_recipe.snapshots
    saved = read_checkpoint(_checkpoint.decode(checkpoint_of(place(server))))
    accepting = replace(recipe, accept_changes=frozenset(["data"]))
    pins = {name: Pin(snapshot.fingerprint, 1) for name, snapshot in zip("ab", snapshots, strict=True)}

    assert pins_for(recipe, "train", False, saved) == pins_for(accepting, "train", False, saved, strict=True) == pins
    assert pins_for(accepting, "train", False, saved) == {}
    for split, evaluation in (("test", False), ("train", True)):
        with pytest.raises(CheckpointError, match="its own checkpoint"):
            pins_for(recipe, split, evaluation, saved)
    with pytest.raises(CheckpointError, match='settings that choose and order the samples of source "a"'):
        pins_for(seeker(RECIPE | {"shuffle": False}).scanned_recipe.recipe, "train", False, saved)
