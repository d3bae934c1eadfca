"""Decides which span of which document goes where in a block's sequences. Lengths in, arrays out.

The number of sequences depends on the lengths alone, never on the key, so it is the same in every pass.
"""

from __future__ import annotations

from bisect import bisect_left, insort
from typing import NamedTuple

import numpy as np

from riffle_server.order.keys import Ints
from riffle_server.order.permutation import permutation
from riffle_server.order.ranges import spread
from riffle_server.recipe.values import Pack
from riffle_server.stages.rows import Mask


class Layout(NamedTuple):
    """Segments, in the order of the sequences that hold them. A document's last token may be the added `eos`."""

    documents: Ints
    starts: Ints  # within the document
    lengths: Ints
    counts: Ints  # of segments, for each sequence


def width(pack: Pack) -> int:
    """The tokens stored for a sequence: with `shift`, one more than its length, for the last label."""
    return pack.length + pack.shift


def packed_lengths(pack: Pack, lengths: Ints, ends_with_eos: Ints) -> Ints:
    """Each document's length once `eos` is added and `too_long` has had its say."""
    lengths = lengths + ends_with_eos
    if pack.too_long == "drop":
        return lengths * (lengths <= width(pack))
    return np.minimum(lengths, width(pack)) if pack.too_long == "truncate" else lengths


def sequences_in(pack: Pack, tokens: Ints) -> Ints:
    """How many sequences it takes to hold each number of tokens, end to end."""
    return np.maximum(-(-(tokens - pack.shift) // pack.length), tokens > 0)


def lay_out(
    pack: Pack, lengths: Ints, key: int | None, members: Ints | None = None, absent: Mask | None = None
) -> Layout:
    """`lengths` come from `packed_lengths`. Without a key the documents stay in order.

    `members` counts the documents of each member of a partition, which follow each other and share no sequence.
    Those that are `absent` are left out, and the others never take more sequences than all would.
    """
    absent = np.zeros(len(lengths), bool) if absent is None else absent
    if members is not None:
        runs = map(slice, (np.cumsum(members) - members).tolist(), np.cumsum(members).tolist())
        layouts = [(run.start, lay_out(pack, lengths[run], key, absent=absent[run])) for run in runs]
        joined = zip(*(each._replace(documents=first + each.documents) for first, each in layouts), strict=True)
        return Layout(*map(np.concatenate, joined))
    order = np.arange(len(lengths), dtype=np.int64) if key is None else permutation(key, len(lengths))
    order = order[((lengths > 0) & ~absent)[order]]
    if pack.method == "concat":
        layout = _concat(pack, lengths[order])
    else:
        layout = _best_fit(pack, lengths[order], lengths[absent])
    return layout._replace(documents=order[layout.documents])


def _concat(pack: Pack, lengths: Ints) -> Layout:
    ends, total = np.cumsum(lengths), lengths.sum(keepdims=True)
    firsts = np.arange(sequences_in(pack, total)[0], dtype=np.int64) * pack.length
    stops = np.minimum(firsts + width(pack), total)
    first_documents = np.searchsorted(ends, firsts, side="right")
    counts = np.searchsorted(ends, stops, side="left") - first_documents + 1
    documents = spread(first_documents, counts)
    begins = (ends - lengths)[documents]
    starts = np.maximum(np.repeat(firsts, counts), begins)
    return Layout(documents, starts - begins, np.minimum(np.repeat(stops, counts), ends[documents]) - starts, counts)


def _spans(pack: Pack, lengths: Ints) -> tuple[Ints, Ints, Ints]:
    """Cuts documents to fit: the document, start and length of each span."""
    cuts = sequences_in(pack, lengths)
    documents = np.repeat(np.arange(len(lengths), dtype=np.int64), cuts)
    starts = spread(np.zeros_like(cuts), cuts) * pack.length
    return documents, starts, np.minimum(lengths[documents] - starts, width(pack))


def _best_fit(pack: Pack, lengths: Ints, absent_lengths: Ints) -> Layout:
    documents, starts, spans = _spans(pack, lengths)
    longest_first, most = np.argsort(-spans, kind="stable"), pack.max_documents or width(pack)
    sequences = _fill_sequences(spans[longest_first], width(pack), most)
    if len(absent_lengths) and len(spans):
        # Best fit can take more sequences for fewer documents. These then go where they would among all.
        all_spans = np.append(spans, _spans(pack, absent_lengths)[2])
        all_longest_first = np.argsort(-all_spans, kind="stable")
        among_all = _fill_sequences(all_spans[all_longest_first], width(pack), most)
        if among_all.max() < sequences.max():
            sequences = np.unique(among_all[all_longest_first < len(spans)], return_inverse=True)[1]
    order = longest_first[np.argsort(sequences, kind="stable")]
    return Layout(documents[order], starts[order], spans[order], np.bincount(sequences))


def _fill_sequences(spans: Ints, capacity: int, most: int) -> Ints:
    """Gives each of the falling `spans` the sequence with the least room that holds it. Equal spans go together.

    A sequence that holds `most` spans has no room.
    """
    full = int(np.count_nonzero(spans == capacity))
    sequences, taken, opened = list(range(full)), [1] * full, full
    rooms: list[tuple[int, int, int]] = []  # (room, sequence, spans that it may yet take), sorted
    values, repeats = np.unique(spans[full:], return_counts=True)
    for span, left in zip(values[::-1].tolist(), repeats[::-1].tolist(), strict=True):
        while left:
            index = bisect_left(rooms, (span, 0, 0))
            if index < len(rooms):
                room, sequence, free = rooms.pop(index)
            else:
                room, sequence, free, opened = capacity, opened, most, opened + 1
            fitting = min(left, room // span, free)
            sequences.append(sequence)
            taken.append(fitting)
            left -= fitting
            if room > fitting * span and free > fitting:
                insort(rooms, (room - fitting * span, sequence, free - fitting))
    return np.repeat(np.array(sequences, np.int64), np.array(taken, np.int64))
