"""Small writers of each token layout. A document is a list or array of IDs. Each returns the path of the shard."""

import gzip
import json
import struct
from pathlib import Path

import numpy as np

DTYPE_CODES = {"uint8": 1, "int8": 2, "int16": 3, "int32": 4, "int64": 5, "uint16": 8, "uint32": 9, "uint64": 10}


def _bytes(values, dtype):
    return np.asarray(values, dtype).tobytes()


def _tokens(documents, dtype):
    return b"".join(_bytes(document, dtype) for document in documents)


def _edges(parts):
    return np.cumsum([0, *map(len, parts)])


def _write(path, content):
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)
    return path


def _write_pair(prefix, index, sequences, dtype):
    _write(f"{prefix}.bin", _tokens(sequences, dtype))
    return _write(f"{prefix}.idx", index)


def _lengths_and_pointers(lengths, dtype):
    lengths = np.asarray(lengths, np.int64)
    return _bytes(lengths, "<i4") + _bytes((np.cumsum(lengths) - lengths) * np.dtype(dtype).itemsize, "<i8")


def _megatron_index(lengths, table, dtype):
    header = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, DTYPE_CODES[dtype], len(lengths), len(table))
    return header + _lengths_and_pointers(lengths, dtype) + _bytes(table, "<i8")


def _sentences(documents, sentence_tokens):
    """The sequences, and the document table."""
    if sentence_tokens is None:
        return documents, range(len(documents) + 1)
    split = [[d[at : at + sentence_tokens] for at in range(0, len(d), sentence_tokens)] for d in documents]
    return [sentence for sentences in split for sentence in sentences], _edges(split)


def write_megatron(prefix, documents, dtype="uint16", *, sentence_tokens=None, modes=False):
    """`sentence_tokens` splits documents into sequences of that length. `modes` writes a multimodal index."""
    sequences, table = _sentences(list(documents), sentence_tokens)
    index = _megatron_index([len(sequence) for sequence in sequences], table, dtype)
    return _write_pair(prefix, index + bytes(len(sequences) * modes), sequences, dtype)


def write_sparse_megatron(prefix, lengths, dtype="uint16", *, ending=()):
    """Documents of zeros that take no disk space. The file's last tokens are `ending`."""
    path = _write(f"{prefix}.idx", _megatron_index(lengths, range(len(lengths) + 1), dtype))
    with Path(f"{prefix}.bin").open("wb") as file:
        file.seek((int(np.sum(lengths, dtype=np.int64)) - len(ending)) * np.dtype(dtype).itemsize)
        file.truncate()
        file.write(_bytes(ending, dtype))
    return path


def write_fairseq(prefix, documents, dtype="uint16"):
    header = b"MMIDIDX\0\0" + struct.pack("<QBQ", 1, DTYPE_CODES[dtype], len(documents))
    return _write_pair(prefix, header + _lengths_and_pointers([len(d) for d in documents], dtype), documents, dtype)


def write_tntidx(prefix, documents, dtype="int32", *, fairseq=False, sentence_tokens=None):
    """The index from before memory mapping. fairseq's has no document table, and stores each ID plus one."""
    sequences, table = _sentences(documents, sentence_tokens)
    count = len(sequences)
    index = b"TNTIDX\0\0" + struct.pack("<5Q", 1, DTYPE_CODES[dtype], np.dtype(dtype).itemsize, count, count)
    tables = _bytes([*range(count + 1), *_edges(sequences), *map(len, sequences)], "<i8")
    if fairseq:
        return _write_pair(prefix, index + tables, [np.asarray(sequence) + 1 for sequence in sequences], dtype)
    return _write_pair(prefix, index + struct.pack("<Q", len(table)) + tables + _bytes(table, "<i8"), sequences, dtype)


def write_fast_llm_legacy(prefix, documents, dtype="uint16", *, version=3, spans=None):
    """`spans` has, for each document, half-open (start, stop) pairs of the tokens that carry no loss."""
    count = len(documents)
    flags = bytes([spans is not None, False][: version - 1])
    index = b"MMIDIDX\0\0" + struct.pack("<Q", version) + flags
    index += struct.pack("<BQQ", DTYPE_CODES[dtype], count, count + 1)
    index += _lengths_and_pointers([len(document) for document in documents], dtype)
    if spans is not None:
        index += _bytes([len(pairs) for pairs in spans], "<i4")
        index += _bytes([(start, stop - 1) for pairs in spans for start, stop in pairs], "<i4")
    return _write_pair(prefix, index + _bytes(range(count + 1), "<i8"), documents, dtype)


def write_fast_llm(path, documents, dtype="uint16", *, spans=None):
    """`spans` is as for `write_fast_llm_legacy`."""
    magic, body = b"fast_llm_prepared_dataset", bytearray(b"lm begin")

    def section(name, content, **facts):
        begin = len(magic) + 8 + len(body)
        body.extend(f"{name} begin".encode() + content + f"{name} end".encode())
        return {
            "type": name,
            "begin": begin,
            "end": len(magic) + 8 + len(body),
            "num_documents": len(documents),
        } | facts

    edges = _edges(documents)
    content = _tokens(documents, dtype) + _bytes(edges, "<i8")
    description = {"tokens": section("token", content, num_tokens=int(edges[-1]), data_type=dtype)}
    if spans is not None:
        pairs = [pair for pairs in spans for pair in pairs]
        content = _bytes(pairs, "<i4") + _bytes(_edges(spans), "<i4")
        description["loss_masking_spans"] = section("range", content, num_ranges=len(pairs))
    body.extend(b"lm end")
    text = json.dumps(description).encode()
    return _write(
        path, magic + struct.pack(">Q", len(magic) + 8 + len(body)) + body + struct.pack(">I", len(text)) + text
    )


def write_raw(path, documents, dtype="uint16"):
    """Bare tokens, as nanoGPT writes them."""
    return _write(path, _tokens(documents, dtype))


def write_llm_c(path, documents, dtype="uint16"):
    magic, version = {"uint16": (20240520, 1), "uint32": (20240801, 7)}[dtype]
    header = struct.pack("<3i", magic, version, _edges(documents)[-1]).ljust(1024, b"\0")
    return _write(path, header + _tokens(documents, dtype))


def write_olmo(path, documents, dtype="uint16"):
    """`path` ends in .npy."""
    edges = _edges(documents)
    lines = [f'{edges[n]},{edges[n + 1]},"id, {n}",source.json.gz,{n}\r\n' for n in range(len(documents))]
    _write(Path(path).with_suffix(".csv.gz"), gzip.compress("".join(lines).encode(), mtime=0))
    return write_raw(path, documents, dtype)


def write_datatrove(path, documents, dtype="uint16", *, masks=None, metadata=True):
    """`path` ends in .ds. `masks` has, for each document, whether each token's loss counts."""
    edges = _edges(documents)
    _write(f"{path}.index", _bytes(edges[1:], "<u8"))
    if masks is not None:
        _write(f"{path}.loss", _tokens(masks, "uint8"))
    if metadata:
        _write(f"{path}.metadata", f"gpt2|{np.dtype(dtype).itemsize}\n{edges[-1]}\n0.00 GT".encode())
    return write_raw(path, documents, dtype)
