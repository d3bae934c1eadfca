"""MosaicML Streaming, from uncompressed MDS shards."""

import sys
from unittest.mock import MagicMock

from torch.utils.data import DataLoader

from benchmarks.peers.reading import forever, shards, text_rows, worker_options
from benchmarks.workloads import SEED, TEXT, WEIGHTS

# It imports these at its start, for features that are not used here.
STAND_INS = (
    "torchvision",
    "torchvision.datasets",
    "torchvision.transforms.functional",
    "transformers",
    "transformers.feature_extraction_utils",
    "transformers.models.auto.tokenization_auto",
    "transformers.tokenization_utils_base",
)


def _import_streaming():
    sys.modules.update({name: MagicMock(VisionDataset=type("VisionDataset", (), {})) for name in STAND_INS})
    import streaming

    return streaming


def convert_text(data, out):
    streaming = _import_streaming()
    for source in WEIGHTS:
        with streaming.MDSWriter(out=f"{out}/{source}", columns={"id": "int", "text": "str"}) as writer:
            for shard in shards(f"{data}/{source}"):
                for row in text_rows(shard):
                    writer.write(row)


def text(data, workers):
    streaming = _import_streaming()
    streams = [streaming.Stream(local=f"{data}/{source}", proportion=weight) for source, weight in WEIGHTS.items()]
    dataset = streaming.StreamingDataset(streams=streams, shuffle=True, shuffle_seed=SEED, batch_size=TEXT.batch_size)
    yield from forever(DataLoader(dataset, TEXT.batch_size, drop_last=True, **worker_options(workers)))
