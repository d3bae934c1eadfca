import datetime
import decimal
import random
import weakref

import numpy as np
import pyarrow as pa
import pytest

from riffle_server.blocks.block import Block, Columns
from riffle_server.delivery.gather import gather
from riffle_server.delivery.payload import PayloadReader, gather_payload

LEAVES = {
    pa.int8(): lambda r: r.randint(-128, 127),
    pa.uint64(): lambda r: r.getrandbits(64),
    pa.float32(): lambda r: r.randint(0, 1000) / 4,
    pa.bool_(): lambda r: r.random() < 0.5,
    pa.string(): lambda r: "é" * r.randint(0, 9),
    pa.large_string(): lambda r: str(r.random()),
    pa.binary(): lambda r: r.randbytes(r.randint(0, 20)),
    pa.binary(3): lambda r: r.randbytes(3),
    pa.decimal128(9, 2): lambda r: decimal.Decimal(r.randint(0, 9999)) / 100,
    pa.date32(): lambda r: datetime.date.fromordinal(r.randint(700_000, 800_000)),
    pa.null(): lambda r: None,
}


def random_type(rng, depth=3):
    if depth == 0 or rng.random() < 0.35:
        return rng.choice(list(LEAVES))
    inner = random_type(rng, depth - 1)
    return rng.choice(
        [
            pa.list_(inner),
            pa.large_list(inner),
            pa.list_(inner, rng.randint(1, 3)),
            pa.struct({"a": inner, "b": random_type(rng, depth - 1)}),
            pa.map_(pa.string(), inner),
        ]
    )


def random_value(rng, kind, nulls):
    if rng.random() < nulls:
        return None
    if kind in LEAVES:
        return LEAVES[kind](rng)
    if pa.types.is_struct(kind):
        return {field.name: random_value(rng, field.type, nulls) for field in kind}
    if pa.types.is_map(kind):
        return [(str(key), random_value(rng, kind.item_type, nulls)) for key in range(rng.randint(0, 3))]
    size = kind.list_size if pa.types.is_fixed_size_list(kind) else rng.randint(0, 3)
    return [random_value(rng, kind.value_type, nulls) for _ in range(size)]


def random_block(rng, schema):
    """Chunks that are slices, some with nulls and some without, of a part of the columns."""
    own = pa.schema([field for field in schema if rng.random() < 0.8] or [schema.field(0)])
    chunks = []
    for _ in range(rng.choice([1, 1, 3])):
        nulls, skipped = rng.choice([0, 0.3]), rng.randint(0, 9)
        count = skipped + rng.randint(1, 12)
        arrays = [pa.array([random_value(rng, field.type, nulls) for _ in range(count)], field.type) for field in own]
        chunks.append(pa.RecordBatch.from_arrays(arrays, schema=own).slice(skipped))
    return chunks


def read_back(payload):
    return pa.ipc.open_stream(b"".join(map(bytes, payload))).read_next_batch()


@pytest.mark.parametrize("seed", range(10))
def test_gathered_rows_are_the_rows_picked_one_by_one(seed):
    rng = random.Random(seed)
    for _ in range(30):
        schema = pa.schema([(f"c{number}", random_type(rng)) for number in range(rng.randint(1, 4))])
        columns = Columns(schema)
        chunked = [random_block(rng, schema) for _ in range(rng.randint(1, 5))]
        rows = [[row for chunk in chunks for row in chunk.to_pylist()] for chunks in chunked]
        which = [rng.randrange(len(rows)) for _ in range(rng.randint(0, 40))]
        places = [rng.randrange(len(rows[block])) for block in which]

        blocks = [Block(columns, chunks) for chunks in chunked]
        batch = read_back(gather_payload(columns, blocks, np.array(which, np.int64), np.array(places, np.int64)))

        batch.validate(full=True)
        assert batch.schema == schema
        absent = dict.fromkeys(schema.names)
        assert batch.to_pylist() == [absent | rows[block][place] for block, place in zip(which, places, strict=True)]


def test_large_rows_are_sent_from_their_blocks_without_a_copy():
    images = [bytes([number]) * 300_001 for number in range(4)]
    chunk = pa.record_batch({"image": images, "id": range(4)})
    columns = Columns(chunk.schema)

    payload = gather_payload(columns, [Block(columns, [chunk])], np.zeros(3, np.int64), np.array([3, 0, 3]))

    assert read_back(payload).to_pydict() == {"image": [images[3], images[0], images[3]], "id": [3, 0, 3]}
    start = chunk.column("image").buffers()[2].address
    assert [pa.py_buffer(part).address - start for part in payload if len(part) == 300_001] == [900_003, 0, 900_003]
    assert PayloadReader(payload).holds_blocks


def test_a_payload_of_small_rows_holds_no_block():
    chunk = pa.record_batch({"text": ["a", "bc"]})
    columns = Columns(chunk.schema)
    block = Block(columns, [chunk])
    payload, alive = gather_payload(columns, [block], np.zeros(2, np.int64), np.array([1, 0])), weakref.ref(block)

    del block

    assert (alive(), PayloadReader(payload).holds_blocks) == (None, False)
    assert read_back(payload).to_pydict() == {"text": ["bc", "a"]}


def test_a_row_past_the_end_of_its_block_is_refused_before_memory_is_read():
    chunk = pa.record_batch({"id": [1, 2]})
    columns = Columns(chunk.schema)
    with pytest.raises(IndexError):
        gather(columns, [Block(columns, [chunk])], np.array([0]), np.array([2]))


def test_a_block_of_another_type_is_refused():
    with pytest.raises(TypeError, match="int64, not int8"):
        Block(Columns(pa.schema({"id": pa.int8()})), [pa.record_batch({"id": [1, 2]})])
