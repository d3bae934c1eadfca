"""The data of a fault run, and the order that it has when nothing goes wrong."""

import gzip
import json
import random
import zlib

import pyarrow as pa
import pyarrow.parquet as pq

import riffle
from tests.support.servers import ServerProcess, write_recipe

EPOCH = 499  # a prime, so that epochs end within a step
SHARDS = {"tables": 32, "lines": 24, "lazy": 9, "parts": 6, "loaded": 1}
ROWS_IN_SHARD = 42  # about a third of a block
ROWS_IN_WINDOWS = 1024  # of all sources, with what is prefetched
LIMIT, KINDS = 700, 3
SIZES = {source: SHARDS[source] * ROWS_IN_SHARD for source in ("tables", "lazy", "loaded")} | {"lines": LIMIT}
SIZES |= {f"parts/{kind}": SHARDS["parts"] * ROWS_IN_SHARD // KINDS for kind in range(KINDS)}
# Ids in `tables`, which count from 0. Whole shards are seen, and parts of the others.
BANNED = set(range(5, SIZES["tables"], 11))
SEEN = {*range(5 * ROWS_IN_SHARD), *range(0, SIZES["tables"], 3)}


def checksum(text):
    return zlib.crc32(text.encode())


def write_corpus(folder):
    """Returns each row's source and the checksum of its text, by id."""
    rng, written = random.Random(0), []
    for source, shards in SHARDS.items():
        (folder / source).mkdir(parents=True)
        for shard in range(shards):
            texts = [rng.randbytes(rng.randrange(2000, 6000)).hex() for _ in range(ROWS_IN_SHARD)]
            rows = [{"id": number, "text": text} for number, text in enumerate(texts, len(written))]
            names = [f"parts/{row['id'] % KINDS}" if source == "parts" else source for row in rows]
            written += zip(names, map(checksum, texts), strict=True)
            stem = folder / source / f"{shard:02}"
            if source == "tables":  # plain pages, in which only the run's own checksums would notice damage
                pq.write_table(pa.Table.from_pylist(rows), f"{stem}.parquet", compression="none", use_dictionary=False)
            elif source == "parts":
                rows = [row | {"meta": {"kind": row["id"] % KINDS}} for row in rows]
                pq.write_table(pa.Table.from_pylist(rows), f"{stem}.parquet")
            elif source == "loaded":  # the texts lie in files of their own
                (folder / "texts").mkdir()
                for row in rows:
                    (folder / "texts" / str(row["id"])).write_text(row["text"])
                stem.with_suffix(".jsonl").write_bytes(
                    _as_lines({"id": row["id"], "file": str(row["id"])} for row in rows)
                )
            elif source == "lazy" and shard % 3:
                stem.with_suffix(".jsonl.gz").write_bytes(gzip.compress(_as_lines(rows), 1))
            else:
                stem.with_suffix(".jsonl").write_bytes(_as_lines(rows))
    for name, ids in (("ban", BANNED), ("seen", SEEN)):
        places = (divmod(number, ROWS_IN_SHARD) for number in sorted(ids))
        rows = ({"source": "tables", "shard": f"{shard:02}.parquet", "row": row} for shard, row in places)
        (folder / f"{name}.jsonl").write_bytes(_as_lines(rows))
    return written


def _as_lines(rows):
    return "".join(f"{json.dumps(row)}\n" for row in rows).encode()


def recipe(root, with_seen, only_ids=False):
    """`seen` refuses a lazy scan, so a recipe has one or the other."""
    own = {
        "tables": {"weight": 0.4},
        "lines": {"weight": 0.3, "splits": {"train": 9, "test": 1}, "split_by": "content", "limit": LIMIT},
        "lazy": {"weight": 0.2, "scan": "lazy", "shuffle": {"window": "512KiB"}},  # a shard is five of its blocks
        "parts": {"weight": 0.08, "partition": {"by": "meta.kind"}, "mix": "equal"},
        "loaded": {"weight": 0.02} | ({} if only_ids else {"load": {"loaded": "file"}, "load_root": f"{root}/texts/"}),
    }
    edits = {} if only_ids else {"ban": f"{root}/ban.jsonl"}
    if with_seen:
        edits["seen"] = f"{root}/seen.jsonl"
        del own["lazy"]["scan"]
    columns = {"columns": ["id"]} if only_ids else {}
    sources = [{"name": name, "path": f"{root}/{name}/", **own[name], **columns} for name in SHARDS]
    ramp = {"at": 2000, "over": 64_000, "weights": {"tables": 30, "lines": 40, "lazy": 20, "parts": 9, "loaded": 1}}
    return {"seed": 7, "epoch": EPOCH, "shuffle": {"window": "3MiB"}, "sources": sources, "schedule": [ramp]} | edits


def calm_order(folder, home, with_seen, positions):
    """The id at each position, from one rank on a fresh server that reads local files and bans nothing."""
    served = write_recipe(home / "calm.yaml", recipe(folder, with_seen, only_ids=True))
    ids = []
    with ServerProcess(served, home) as server, riffle.Stream("calm", EPOCH, server=server.address) as stream:
        while len(ids) < positions:
            ids += [number for batch in stream for number in batch["id"].tolist()]
    return ids
