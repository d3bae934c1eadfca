"""Writes tf.train.Example records and TFRecord files from their descriptions, with none of Riffle's code."""

import struct


def varint(number):
    number &= (1 << 64) - 1
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + varint(number >> 7)


def field(number, data):
    return varint(number << 3 | 2) + varint(len(data)) + data


def feature(values):
    values = values if isinstance(values, list) else [values]
    if values and isinstance(values[0], bytes):
        return field(1, b"".join(field(1, value) for value in values))
    if values and isinstance(values[0], float):
        return field(2, field(1, struct.pack(f"<{len(values)}f", *values)))
    return field(3, field(1, b"".join(map(varint, values))))


def example(features, feature_lists=None):
    def named(encoded):
        return b"".join(field(1, field(1, name.encode()) + field(2, value)) for name, value in encoded.items())

    record = field(1, named({name: feature(values) for name, values in features.items()}))
    if feature_lists:
        steps = {name: b"".join(field(1, feature(step)) for step in it) for name, it in feature_lists.items()}
        record += field(2, named(steps))
    return record


def framed(records):
    import google_crc32c

    def with_checksum(data):
        crc = google_crc32c.value(data)
        return data + struct.pack("<I", ((crc >> 15) + (crc << 17) + 0xA282EAD8) % 2**32)

    return b"".join(with_checksum(struct.pack("<Q", len(record))) + with_checksum(record) for record in records)


def write_array_record(path, records, options="group_size:1"):
    from array_record.python.array_record_module import ArrayRecordWriter

    writer = ArrayRecordWriter(str(path), options)
    for record in records:
        writer.write(record)
    writer.close()


def some_rows(count=30, size=50_000):
    """Over 1 MiB by default, with an absent feature, an empty list and a negative number."""
    return [
        {"id": n - 1, "image": bytes([n]) * size, "box": [n / 4, 0.5], "tokens": list(range(n % 4))}
        | ({"note": b"odd"} if n % 2 else {})
        for n in range(count)
    ]
