import itertools

import pyarrow as pa
import pytest

from riffle._wire.packed import PACKING, SEGMENT_LENGTHS, PackedColumns

TOKENS = [[1, 2, 3, 4], [5, 6, 7, 8], [9, 0, 0, 0]]
LENGTHS = [[3, 1], [1, 3], [1]]
PLAIN = {
    "input_ids": TOKENS,
    "position_ids": [[0, 1, 2, 0], [0, 0, 1, 2], [0, 0, 0, 0]],
    "segment_ids": [[1, 1, 1, 2], [1, 2, 2, 2], [1, 0, 0, 0]],
    "loss_mask": [[1, 1, 1, 1], [1, 1, 1, 1], [1, 0, 0, 0]],
}
SHIFTED = {
    "input_ids": [[1, 2, 3], [5, 6, 7], [9, 0, 0]],
    "position_ids": [[0, 1, 2], [0, 0, 1], [0, 0, 0]],
    "segment_ids": [[1, 1, 1], [1, 2, 2], [1, 0, 0]],
    "loss_mask": [[1, 1, 1], [1, 1, 1], [0, 0, 0]],
    "labels": [[2, 3, 4], [6, 7, 8], [-100, -100, -100]],
}


def on_the_wire(shift):
    columns = {
        "input_ids": pa.array(TOKENS, pa.list_(pa.uint8(), 4)),
        SEGMENT_LENGTHS: pa.array(LENGTHS, pa.list_(pa.int32())),
    }
    return pa.record_batch(columns).replace_schema_metadata({PACKING: f"{4 - shift} {shift} 0"})


@pytest.mark.parametrize(("shift", "expected"), [(0, PLAIN), (1, SHIFTED)])
@pytest.mark.parametrize(("start", "stop"), [(0, 3), (0, 1), (1, 2), (1, 3)])
def test_any_run_of_sequences_expands_alone(shift, expected, start, stop):
    expected = {name: rows[start:stop] for name, rows in expected.items()}
    assert PackedColumns(on_the_wire(shift)).arrow(start, stop).to_pydict() == expected
    assert PackedColumns(on_the_wire(shift)[start:stop]).arrow(0, stop - start).to_pydict() == expected


def test_writing_to_a_column_changes_no_later_one():
    columns = PackedColumns(on_the_wire(1))
    for name in columns.names:
        columns.convert(name, 0, 3)[:] = 0
    assert columns.arrow(0, 3).to_pydict() == SHIFTED


@pytest.mark.parametrize(("shift", "expected"), [(0, PLAIN), (1, SHIFTED)])
def test_batches_share_no_rows_in_whatever_order_they_are_converted(shift, expected):
    runs = [(start, stop) for start in range(3) for stop in range(start + 1, 4)]
    for asked in itertools.product(runs, repeat=3):
        columns = PackedColumns(on_the_wire(shift))
        for start, stop in asked:
            for name, rows in expected.items():
                values = columns.convert(name, start, stop)
                assert values.tolist() == rows[start:stop]
                assert values.flags.c_contiguous
                values[:] = 77
