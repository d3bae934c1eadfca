"""Writes sources whose rows say which they are, and describes them to the reference."""

import json

from tests.promises.reference import Source

BLOCK_FILE_BYTES = 540_000  # over half a block, so that no two such files are joined


def write_source(folder, shard_rows, window=None):
    """JSON Lines shards with these numbers of rows, and a column `id` that counts through them.

    Returns the recipe's entry and the reference's Source, both named after the folder. With `window`, in blocks, each
    shard is padded to make a block of its own.
    """
    folder.mkdir(parents=True)
    first = 0
    for number, rows in enumerate(shard_rows):
        lines = [{"id": row} for row in range(first, first + rows)]
        if window:
            lines[0]["pad"] = ""
            lines[0]["pad"] = "x" * (BLOCK_FILE_BYTES - len(_text(lines)))
        (folder / f"part-{number:04}.jsonl").write_text(_text(lines))
        first += rows
    entry = {"name": folder.name, "path": str(folder)}
    if not window:
        return entry, Source(folder.name, [first])
    shuffle = {"window": f"{window * BLOCK_FILE_BYTES + BLOCK_FILE_BYTES // 2}B"}
    return entry | {"columns": ["id"], "shuffle": shuffle}, Source(folder.name, list(shard_rows), window)


def _text(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)
