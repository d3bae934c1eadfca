import random
import re

import pytest

from riffle import CheckpointError
from riffle._wire.checkpoint import at_step, decode, encode
from riffle.v1.checkpoint_pb2 import Checkpoint

MESSAGE = Checkpoint(order_version=1, seed=-5, split="tráin", step=10**9, position=2**50, weights_digest=b"\xff" * 8)
TEXT = encode(MESSAGE)


def test_a_checkpoint_is_url_safe_text_that_reads_back():
    assert re.fullmatch(r"riffle1_[A-Za-z0-9_-]+", TEXT)
    assert decode(TEXT) == MESSAGE


@pytest.mark.parametrize("saved", [f"{TEXT}\n", f"{TEXT}\r\n", f"  {TEXT} ", f"\ufeff{TEXT}\r\n"])
def test_what_a_text_file_adds_around_it_is_ignored(saved):
    assert decode(saved) == MESSAGE


def test_every_cut_and_every_changed_lost_or_added_character_is_noticed():
    rng = random.Random(0)
    for at in range(len(TEXT)):
        other = rng.choice([each for each in "Aa0_-=+/é" if each != TEXT[at]])
        head, tail = TEXT[:at], TEXT[at + 1 :]
        for damaged in (head, head + tail, head + other + tail, head + other + TEXT[at:]):
            with pytest.raises(CheckpointError):
                decode(damaged)


@pytest.mark.parametrize("value", [None, 5, TEXT.encode(), {"checkpoint": TEXT}])
def test_only_text_is_a_checkpoint(value):
    with pytest.raises(CheckpointError, match="is a str"):
        decode(value)


def test_a_later_format_asks_for_an_upgrade():
    with pytest.raises(CheckpointError, match=r"format 2.*Upgrade"):
        decode(TEXT.replace("riffle1", "riffle2"))


def test_moving_a_copy_to_another_step_leaves_the_template_alone():
    moved = at_step(MESSAGE, 3, 96)
    assert (moved.step, moved.position, moved.seed, MESSAGE.step) == (3, 96, -5, 10**9)
