import pytest

from riffle_server.formats.tables.thrift import decode_struct


def test_fields_are_found_by_number():
    parts = [
        b"\x15\x03",  # field 1: the integer -2
        b"\x11",  # field 2: true
        b"\x28\x02hi",  # field 4: two bytes
        b"\x19\xf6\x10" + b"\xd8\x04" * 16,  # field 5: a long list of 300s
        b"\x0c\xc8\x01\x12\x00",  # field 100: a struct whose field 1 is false
        b"\x00",
    ]
    assert decode_struct(b"".join(parts)) == {1: -2, 2: True, 4: b"hi", 5: [300] * 16, 100: {1: False}}


@pytest.mark.parametrize(
    "data",
    [
        pytest.param(b"\x15\x03", id="no end"),
        pytest.param(b"\x1c" * 100_000, id="endless nesting"),
        pytest.param(b"\x19\xf7" + b"\xff" * 8 + b"\x01", id="a huge list"),
        pytest.param(b"\x16" + b"\xff" * 100 + b"\x01\x00", id="a huge integer"),
    ],
)
def test_damage_is_a_value_error(data):
    with pytest.raises(ValueError, match="Thrift"):
        decode_struct(data)
