import itertools
import pickle
from datetime import UTC, date, datetime
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pytest

from riffle import DataError
from riffle_server.formats.base import VALUES_PER_ROW, VARIES
from riffle_server.formats.schema import WRITTEN_AS_TEXT, TypeConflict, conform, join_schemas, plain_type

MARK = {WRITTEN_AS_TEXT: b"1"}
MOMENT = datetime(2024, 1, 2, tzinfo=UTC)


def join(*sides):
    fields = [pa.field("x", *side) if isinstance(side, tuple) else pa.field("x", side) for side in sides]
    return join_schemas((f"shard-{n}", pa.schema([field])) for n, field in enumerate(fields)).field("x")


def conformed(array, type):
    batch = conform(pa.record_batch({"x": array}), pa.schema({"x": type}))
    batch.validate(full=True)
    assert batch.schema.types == [type]
    return batch["x"].to_pylist()


@pytest.mark.parametrize(
    ("array", "plain"),
    [
        (pa.array(["a", None, "b", "a"]).dictionary_encode(), pa.string()),
        (pc.run_end_encode(pa.array([1, 1, None, 2, 2])), pa.int64()),
        (pa.array(["a", None, "b"], pa.string_view()), pa.large_string()),
        (pa.array([b"a", None, b"b"], pa.binary_view()), pa.large_binary()),
        (pa.array([[1], None, [2, 3]], pa.list_view(pa.int8())), pa.list_(pa.int8())),
        (pa.array([["a"], None, ["b"]], pa.large_list_view(pa.string_view())), pa.large_list(pa.large_string())),
        (pa.array(["1", None, "{}"], pa.json_()), pa.string()),
        (pa.array([[1], [2], None], pa.list_(pa.field("element", pa.int8(), False))), pa.list_(pa.int8())),
        (pa.array([{"a": 1}, None], pa.struct([pa.field("a", pa.int8(), False)])), pa.struct({"a": pa.int8()})),
        (
            pa.array([[("a", "b")], None, [("c", None)]], pa.map_(pa.string(), pa.string_view())),
            pa.map_(pa.string(), pa.large_string()),
        ),
    ],
)
def test_encodings_and_views_become_plain_types_with_the_same_values(array, plain):
    assert str(plain_type(array.type)) == str(plain)
    assert conformed(array[1:], plain) == array.to_pylist()[1:]


@pytest.mark.parametrize("axes", [(0, 1, 2, 3), (0, 2, 1, 3), (0, 2, 3, 1)])
def test_tensors_become_nested_lists_of_their_shape(axes):
    stored = np.arange(72).reshape(3, 2, 3, 4)
    type = pa.fixed_shape_tensor(pa.int64(), (2, 3, 4), permutation=[axis - 1 for axis in axes[1:]])
    tensors = pa.ExtensionArray.from_storage(type, pa.FixedSizeListArray.from_arrays(stored.ravel(), 24))
    assert conformed(tensors[1:], plain_type(type)) == stored.transpose(axes)[1:].tolist()


def test_unions_and_repeated_names_are_refused_by_shard_and_column():
    with pytest.raises(DataError, match="column 'x' of shard-0: the union"):
        join(pa.list_(pa.dense_union([pa.field("a", pa.int8())])))
    with pytest.raises(DataError, match="one has more than one column named 'a'"):
        join_schemas([("one", pa.schema([("a", pa.int8()), ("a", pa.int8())]))])


@pytest.mark.parametrize(
    ("left", "right", "joined"),
    [
        (pa.nulls(2), pa.array(["a"]), pa.string()),
        (pa.array([65535], pa.uint16()), pa.array([-1], pa.int32()), pa.int32()),
        (pa.array([65535], pa.uint16()), pa.array([-1], pa.int8()), pa.int32()),
        (pa.array([2**64 - 1], pa.uint64()), pa.array([1]), pa.uint64()),
        (pa.array([2**24 + 1], pa.int32()), pa.array([1.5], pa.float32()), pa.float64()),
        (pa.array(np.float16([1.5])), pa.array([2.5], pa.float32()), pa.float32()),
        (pa.array(["a"]), pa.array(["b"], pa.large_string()), pa.large_string()),
        (pa.array([b"ab"], pa.binary(2)), pa.array([b"c"]), pa.binary()),
        (pa.array([[], None, [None]]), pa.array([[{"a": 1}]]), pa.list_(pa.struct({"a": pa.int64()}))),
        (
            pa.array([[1], None], pa.list_(pa.int8(), 1)),
            pa.array([[1, 2]], pa.list_(pa.int8(), 2)),
            pa.list_(pa.int8()),
        ),
        (
            pa.array([None, [1]], pa.list_(pa.int8(), 1)),
            pa.array([[2]], pa.list_(pa.int16(), 1)),
            pa.list_(pa.int16(), 1),
        ),
        (
            pa.array([MOMENT], pa.timestamp("s", "Asia/Tokyo")),
            pa.array([MOMENT], pa.timestamp("us", "UTC")),
            pa.timestamp("us", "UTC"),
        ),
        (pa.array([date(2024, 1, 2)]), pa.array([date(2024, 1, 3)], pa.date64()), pa.date64()),
        (pa.array([Decimal("123.4")]), pa.array([Decimal("1.234")]), pa.decimal128(6, 3)),
        (pa.array([Decimal("1.5")]), pa.array([-(2**63)]), pa.decimal128(21, 1)),
    ],
)
def test_types_widen_in_either_order_and_keep_their_values(left, right, joined):
    assert join(left.type, right.type).type == join(right.type, left.type).type == joined
    assert conformed(left, joined) == left.to_pylist()
    assert conformed(right, joined) == right.to_pylist()


def test_columns_and_fields_that_a_shard_lacks_are_null():
    first = pa.RecordBatch.from_pylist([{"b": 1, "s": {"p": 1}}, {"b": 2, "s": None}])
    second = pa.RecordBatch.from_pylist([{"s": {"q": "x", "p": 0.5}, "a": True}])
    schema = join_schemas([("first", first.schema), ("second", second.schema)])
    assert schema.names == ["b", "s", "a"]
    assert conform(first, schema).to_pylist() == [
        {"b": 1, "s": {"p": 1, "q": None}, "a": None},
        {"b": 2, "s": None, "a": None},
    ]
    assert conform(second, schema).to_pylist() == [{"b": None, "s": {"p": 0.5, "q": "x"}, "a": True}]
    assert len(conform(first, pa.schema([]))) == 2


@pytest.mark.parametrize(
    ("left", "right"),
    [
        (pa.int64(), pa.string()),
        (pa.bool_(), pa.int8()),
        (pa.string(), pa.binary()),
        (pa.list_(pa.int8()), pa.int8()),
        (pa.timestamp("s"), pa.timestamp("s", "UTC")),
        (pa.struct({"a": pa.int8()}), pa.struct({"a": pa.string()})),
    ],
)
def test_a_conflict_names_the_column_and_the_two_shards_at_odds(left, right):
    with pytest.raises(TypeConflict, match=r"'x' is .* in shard-1, but .* in shard-3") as raised:
        join(pa.null(), left, pa.null(), right)
    conflict = pickle.loads(pickle.dumps(raised.value))
    assert (conflict.column, conflict.sides) == ("x", (("shard-1", left), ("shard-3", right)))


@pytest.mark.parametrize(
    ("array", "type"),
    [
        (pa.array([2**53 + 1]), pa.float64()),
        (pa.array([[{"a": 2**53 + 1}]]), pa.list_(pa.struct({"a": pa.float64()}))),
        (pa.array([-1]), pa.uint64()),
        (pa.array([0.1]), pa.float32()),
        (pa.array([1.5]), pa.string()),
        (pa.array(["007"]), pa.int64()),
        (pa.array([2**62], pa.timestamp("s")), pa.timestamp("ns")),
        (pa.array([{"a": 1, "b": 2}]), pa.struct({"a": pa.int64()})),
        (pa.array([[1], [2, 3]]), pa.list_(pa.int64(), 2)),
    ],
)
def test_a_value_that_would_change_is_an_error(array, type):
    with pytest.raises(DataError, match="column 'x'"):
        conformed(array, type)


def test_matching_columns_are_not_copied():
    batch = pa.record_batch({"a": [1, 2], "b": [3, 4]})
    result = conform(batch, pa.schema({"b": pa.int64(), "c": pa.string()}))
    assert result["b"].buffers()[1].address == batch["b"].buffers()[1].address


def test_values_per_row_is_kept_only_where_all_agree():
    def stated(count):
        return pa.list_(pa.int8()), True, {VALUES_PER_ROW: count}

    assert join(stated(b"4"), pa.null(), stated(b"4"), pa.list_(pa.int8(), 4)).metadata == {VALUES_PER_ROW: b"4"}
    assert join(stated(b"4"), stated(b"5")).metadata is None
    assert join(stated(b"4"), pa.list_(pa.int8())).metadata is None
    assert join(pa.list_(pa.int8(), 4), pa.list_(pa.int8(), 5)).metadata == {VALUES_PER_ROW: VARIES}
    assert join(stated(VARIES), pa.list_(pa.int8(), 5)).metadata == {VALUES_PER_ROW: VARIES}


def test_a_type_inferred_from_text_gives_way_to_text_in_any_order():
    number, flag = (pa.int64(), True, MARK), (pa.bool_(), True, MARK)
    for sides in itertools.permutations([number, flag, pa.string()]):
        assert join(*sides).equals(pa.field("x", pa.string()), check_metadata=True)
    assert join(number, flag).equals(pa.field("x", pa.string(), metadata=MARK), check_metadata=True)
    assert join(number, pa.float64()).equals(pa.field("x", pa.float64()), check_metadata=True)
    with pytest.raises(TypeConflict, match=r"shard-1.*shard-2"):
        join(number, pa.int64(), pa.string())
