"""Decodes Thrift's compact encoding, in which a Parquet footer is written."""

from __future__ import annotations

from typing import Any

Struct = dict[int, Any]  # by field number

_TRUE, _FALSE, _BYTE, _I16, _I32, _I64, _DOUBLE, _BINARY, _LIST, _SET, _MAP, _STRUCT = range(1, 13)
_LONG_LIST = 15  # in place of a list's length, which then follows


def decode_struct(data: bytes) -> Struct:
    """The struct at the start of `data`, or a ValueError. Each value uses up a byte, which bounds time and memory."""
    try:
        return _struct(data, 0)[0]
    except (IndexError, RecursionError):
        raise ValueError("a Thrift struct does not end") from None


def _struct(data: bytes, at: int) -> tuple[Struct, int]:
    fields: Struct = {}
    number = 0
    while header := data[at]:
        at += 1
        if header >> 4:
            number += header >> 4
        else:
            number, at = _value(data, at, _I16)
        kind = header & 15
        if kind in (_TRUE, _FALSE):
            fields[number] = kind == _TRUE
        else:
            fields[number], at = _value(data, at, kind)
    return fields, at + 1


def _value(data: bytes, at: int, kind: int) -> tuple[Any, int]:
    if _I16 <= kind <= _I64:
        zigzag, at = _varint(data, at)
        return (zigzag >> 1) ^ -(zigzag & 1), at
    if kind == _STRUCT:
        return _struct(data, at)
    if kind == _BINARY:
        length, at = _varint(data, at)
        return data[at : at + length], at + length
    if kind in (_LIST, _SET):
        return _list(data, at)
    if _TRUE <= kind <= _BYTE:
        return data[at], at + 1
    if kind == _DOUBLE:  # left as bytes: no size or offset is one
        return bytes([data[at + byte] for byte in range(8)]), at + 8
    raise ValueError(f"Thrift type {kind} has no use in Parquet")


def _list(data: bytes, at: int) -> tuple[list[Any], int]:
    length, kind = divmod(data[at], 16)
    at += 1
    if length == _LONG_LIST:
        length, at = _varint(data, at)
    values = []
    for _ in range(length):
        value, at = _value(data, at, kind)
        values.append(value)
    return values, at


def _varint(data: bytes, at: int) -> tuple[int, int]:
    value = shift = 0
    while (byte := data[at]) > 127:
        value |= (byte & 127) << shift
        shift += 7
        at += 1
        if shift > 63:
            raise ValueError("a Thrift integer has over 64 bits")
    return value | byte << shift, at + 1
