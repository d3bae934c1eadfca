import csv
import gzip
import json
import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import yaml

from riffle import DataError, RiffleError
from riffle_server.formats import limits
from riffle_server.formats.base import Format, Piece, Scan, Shard
from riffle_server.formats.contract import BrokenContract, check_format
from riffle_server.formats.registry import ADDED_FORMATS, BUILT_IN, format_by_name, format_class
from riffle_server.storage.access import Storage
from tests.support import array_files, token_files
from tests.support.format_reading import read_pieces

# Over 1 MiB in all, so that formats which can cut a shard do.
ROWS = [{"id": number, "text": f"é{number} " + "word" * 4000} for number in range(100)]
COLUMNS = {name: np.array([row[name] for row in ROWS]) for name in ROWS[0]}
DOCUMENTS = [[number + 1] * 20_000 + [0] for number in range(30)]
TOKEN_ROWS = [{"input_ids": document} for document in DOCUMENTS]


def parquet(path):
    pq.write_table(pa.Table.from_pylist(ROWS), path, row_group_size=10)
    return ROWS


def arrow(path):
    table = pa.Table.from_pylist(ROWS)
    with (pa.ipc.new_file if path.suffix == ".feather" else pa.ipc.new_stream)(path, table.schema) as writer:
        writer.write_table(table, 10)
    return ROWS


def open_text(path):
    return (gzip.open if path.suffix == ".gz" else open)(path, "wt", encoding="utf-8", newline="")


def json_lines(path):
    with open_text(path) as file:
        file.writelines(json.dumps(row) + "\n" for row in ROWS)
    return ROWS


def json_array(path):
    with open_text(path) as file:
        json.dump(ROWS, file, indent=1)
    return ROWS


def separated(path):
    with open_text(path) as file:
        csv.writer(file, "excel-tab" if path.suffix == ".tsv" else "excel").writerows(
            [ROWS[0], *map(dict.values, ROWS)]
        )
    return ROWS


def text(path):
    with open_text(path) as file:
        file.writelines(row["text"] + "\n" for row in ROWS)
    return [{"text": row["text"]} for row in ROWS]


def megatron(path):
    token_files.write_megatron(path.with_suffix(""), DOCUMENTS)
    return TOKEN_ROWS


def fast_llm(path):
    token_files.write_fast_llm(path, DOCUMENTS)
    return TOKEN_ROWS


def tokens(path):
    token_files.write_datatrove(path, DOCUMENTS)
    return TOKEN_ROWS


def hdf5(path):
    h5py = pytest.importorskip("h5py")
    with h5py.File(path, "w") as file:
        file.create_dataset("id", data=COLUMNS["id"], compression="gzip")
        file["text"] = COLUMNS["text"].tolist()
    return ROWS


def npy(path):
    np.save(path, np.array(DOCUMENTS, "uint16"))
    return [{"array": document} for document in DOCUMENTS]


def npz(path):
    (np.savez_compressed if "deflated" in path.name else np.savez)(path, **COLUMNS)
    return ROWS


def webdataset(path):
    members = [(f"{row['id']}.txt", row["text"].encode()) for row in ROWS]
    array_files.write_tar(path, members, "w" if path.suffix == ".tar" else "w:gz")
    return [{"__key__": str(row["id"]), "txt": row["text"]} for row in ROWS]


def mds(path):
    array_files.write_mds(path, {"id": "int", "text": "str"}, ROWS)
    return ROWS


WRITERS = {
    "a.parquet": parquet,
    "a.arrow": arrow,
    "a.feather": arrow,
    "a.jsonl": json_lines,
    "a.jsonl.gz": json_lines,
    "a.json": json_array,
    "a.csv": separated,
    "a.csv.gz": separated,
    "a.tsv": separated,
    "a.txt": text,
    "a.idx": megatron,
    "a.fast_llm_dataset": fast_llm,
    "a.ds": tokens,
    "a.h5": hdf5,
    "a.npy": npy,
    "a.npz": npz,
    "deflated.npz": npz,
    "a.tar": webdataset,
    "a.tgz": webdataset,
    "a.mds": mds,
    "a.mds.zstd": mds,
}


@pytest.mark.parametrize("name", WRITERS)
def test_a_built_in_format_keeps_the_contract(tmp_path, name):
    rows = WRITERS[name](tmp_path / name)
    check_format(format_class(format_by_name(name))(), tmp_path / name, rows)


@pytest.mark.parametrize("name", ["a.h5", "a.npy", "a.npz", "deflated.npz", "a.tar", "a.mds"])
def test_arrays_and_archives_give_the_same_rows_from_s3(tmp_path, s3, name):
    rows, format = WRITERS[name](tmp_path / name), format_class(format_by_name(name))()
    storage = Storage(s3.options)
    shard = Shard(storage.file(storage.stat(s3.upload(tmp_path / name))))
    assert read_pieces(format, shard, format.scan(shard)).to_pylist() == rows


def test_no_built_in_format_escapes_the_contract():
    of_folders = {"delta", "files"}  # the contract is about one file
    assert set(map(format_by_name, WRITERS)) == set(BUILT_IN) - of_folders - set(ADDED_FORMATS)  # in their own tests


class Sound(Format):
    """A count of rows, then one byte for each."""

    name = "sound"

    def scan(self, shard):
        rows = shard.file.read(0, 1).to_pybytes()[0]
        pieces = [Piece(2, 2, start, start + 2) for start in range(1, rows, 2)]
        return Scan.of(pa.schema({"n": pa.int64()}), pieces)

    def read(self, shard, scan, piece, columns):
        yield pa.record_batch({"n": list(self.load(shard.file, piece))})

    def load(self, file, piece):
        return file.read(piece.start, piece.stop).to_pybytes()


class LosesARow(Sound):
    def load(self, file, piece):
        return super().load(file, piece)[:1]


class SwapsRows(Sound):
    def load(self, file, piece):
        return super().load(file, piece)[::-1]


class ChangesType(Sound):
    def scan(self, shard):
        return replace(super().scan(shard), schema=pa.schema({"n": pa.int8()}))


class KeepsAPath(Sound):
    def scan(self, shard):
        return replace(super().scan(shard), details={"path": shard.file.path})


class KeepsBytes(Sound):
    def scan(self, shard):
        return replace(super().scan(shard), details={"header": b"x"})


class OpensThePath(Sound):
    def scan(self, shard):
        Path(shard.file.path).read_bytes()
        return super().scan(shard)


class KeepsItsPlace(Sound):
    place = -1

    def load(self, file, piece):
        self.place = (self.place + 2) % 4
        return file.read(self.place, self.place + 2).to_pybytes()


class BlamesTheFile(Sound):
    def load(self, file, piece):
        try:
            return super().load(file, piece)
        except RiffleError:
            raise DataError(f"{file.path} is damaged") from None


class CrashesOnDamage(Sound):
    def scan(self, shard):
        1 / shard.file.size
        return super().scan(shard)


class NamesNoFile(Sound):
    def scan(self, shard):
        if not shard.file.size:
            raise DataError("it is empty")
        return super().scan(shard)


BROKEN = {
    LosesARow: "a piece of 2 rows gave 1",
    SwapsRows: "row 0 is",
    ChangesType: "int8 in the scan",
    KeepsAPath: "no path in it",
    KeepsBytes: "JSON values",
    OpensThePath: "read only through File",
    KeepsItsPlace: "in any order",
    BlamesTheFile: "must leave `read` as itself",
    CrashesOnDamage: "must give a DataError",
    NamesNoFile: "must name the file",
}


@pytest.mark.parametrize("broken", BROKEN)
def test_the_contract_names_the_rule_that_a_format_breaks(tmp_path, broken):
    path, rows = tmp_path / "a.sound", [{"n": n} for n in (5, 6, 7, 8)]
    path.write_bytes(bytes([4, 5, 6, 7, 8]))
    check_format(Sound(), path, rows)
    with pytest.raises(BrokenContract, match=BROKEN[broken]):
        check_format(broken(), path, rows)


def test_the_manual_has_every_format_valid_options_and_the_true_limits(pytestconfig):
    page = (pytestconfig.rootpath / "docs" / "formats.md").read_text(encoding="utf-8")
    assert [name for name in BUILT_IN if f"`{name}`" not in page] == []
    examples = [yaml.safe_load(example) for example in re.findall(r"`format: (\{.*?\})`", page)]
    assert examples
    for options in examples:
        assert format_class(options.pop("name"))(options).options == options
    assert [name for name, value in vars(limits).items() if name.startswith("MAX") and f"{value:,} |" not in page] == []
