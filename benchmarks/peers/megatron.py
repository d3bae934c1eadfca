"""NVIDIA's megatron-core: its blended GPT dataset, which also builds labels, a loss mask and positions."""

import torch.distributed
from megatron.core.datasets.blended_megatron_dataset_builder import BlendedMegatronDatasetBuilder
from megatron.core.datasets.gpt_dataset import GPTDataset, GPTDatasetConfig
from torch.utils.data import DataLoader

from benchmarks.peers.reading import forever, worker_options
from benchmarks.workloads import END_OF_DOCUMENT, PACKED, SEED, SEQUENCE_LENGTH, TOKENS, WEIGHTS


class _Tokenizer:
    """The few facts that the dataset asks of a tokenizer."""

    vocab_size = END_OF_DOCUMENT + 1
    eod = END_OF_DOCUMENT
    unique_identifiers = "stand-in"


def build(kind, prefixes, weights, split, sizes, cache=None):
    """The train, validation and test datasets, of class `kind`."""
    if not torch.distributed.is_initialized():
        torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    config = GPTDatasetConfig(
        random_seed=SEED,
        sequence_length=SEQUENCE_LENGTH,
        blend=(prefixes, weights),
        split=split,
        path_to_cache=cache,
        tokenizer=_Tokenizer(),
        reset_position_ids=False,
        reset_attention_mask=False,
        eod_mask_loss=False,
        create_attention_mask=False,
    )
    return BlendedMegatronDatasetBuilder(kind, sizes, lambda: True, config).build()


def tokens(data, workers):
    prefixes, sizes = [f"{data}/{source}" for source in WEIGHTS], [TOKENS // SEQUENCE_LENGTH, 0, 0]
    train, *_ = build(GPTDataset, prefixes, list(WEIGHTS.values()), "1,0,0", sizes, f"{data}-megatron-indexes")
    for batch in forever(DataLoader(train, PACKED.batch_size, drop_last=True, **worker_options(workers))):
        yield {"input_ids": batch["tokens"]}
