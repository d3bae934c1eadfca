"""Writes token files with megatron-core, and prints the documents that it reads from them and from any others.

Arguments: a folder to write to, a JSON list of splits, and the prefixes of other pairs. The last line of output is
JSON: for each way to split, for each part, for each prefix, the digests of its documents. "" is the way with no split.
"""

import itertools
import json
import sys

import numpy as np
import torch
from megatron.core.datasets.gpt_dataset import GPTDataset
from megatron.core.datasets.indexed_dataset import IndexedDataset, IndexedDatasetBuilder

from benchmarks.peers.megatron import build
from benchmarks.peers.reading import digest
from benchmarks.workloads import SEED

# Documents, sequences in each, and token type. With 50 and 250 documents, some edges of splits fall on a half.
PAIRS = (1000, 1, np.uint16), (50, 1, np.uint16), (250, 1, np.int32), (3337, 1, np.int32), (120, 3, np.uint16)


class _Part(GPTDataset):
    """Keeps the sequences that the builder deals to one part of a split, and packs nothing."""

    num_samples = None

    def __init__(self, reader, path, numbers, *_):
        self.digests = [digest(reader[number]) for number in numbers.tolist()]

    def __len__(self):
        return len(self.digests)


def write_pair(folder, documents, sequences, dtype):
    random, prefix = np.random.default_rng([SEED, documents]), f"{folder}/generated-{documents}"
    builder = IndexedDatasetBuilder(f"{prefix}.bin", dtype)
    for lengths in random.integers(1, 900, (documents, sequences)).tolist():
        builder.add_document(torch.from_numpy(random.integers(np.iinfo(dtype).max, size=sum(lengths))), lengths)
    builder.finalize(f"{prefix}.idx")
    return prefix


def main(folder, splits, *others):
    found = {"": {"train": {}}}
    for prefix in [*(write_pair(folder, *pair) for pair in PAIRS), *others]:
        reader = IndexedDataset(prefix)
        edges = reader.document_indices.tolist()
        found[""]["train"][prefix] = [digest(np.concatenate(reader[a:b])) for a, b in itertools.pairwise(edges)]
        if len(edges) - 1 != len(reader):
            continue  # Megatron would split these by sequence, through the middle of a document
        for split in json.loads(splits):
            parts = build(_Part, [prefix], None, split, [None] * 3)
            for name, part in zip(("train", "validation", "test"), parts, strict=True):
                if part is not None:
                    found.setdefault(split, {}).setdefault(name, {})[prefix] = part.digests
    print(json.dumps(found))


if __name__ == "__main__":
    main(*sys.argv[1:])
