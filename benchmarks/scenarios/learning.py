"""What a narrower shuffle window costs a model that is trained on data sorted by topic."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from statistics import mean, stdev

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch

import riffle
from benchmarks.processes import Failed
from benchmarks.results import Figure, Run
from benchmarks.servers import Setup, serve
from benchmarks.workloads import RECIPE_NAME, SEED, made_once

TOPICS, TOPIC_BLOCKS, BLOCK_ROWS, ROW_BYTES = 64, 16, 256, 4096
VOCABULARY, LENGTH = 64, 12
BATCH_SIZE, SEEDS = 256, 5
STEPS = TOPICS * TOPIC_BLOCKS * BLOCK_ROWS // BATCH_SIZE
WINDOWS = "all", "256MiB", "32MiB", "4MiB"


def _texts(topic: int, rows: int, held_out: bool = False) -> np.ndarray:
    """A Markov chain. All topics share its grammar, and each prefers its own tokens."""
    grammar = np.random.default_rng([SEED, 8]).normal(size=(VOCABULARY, VOCABULARY))
    preference = 1.5 * np.random.default_rng([SEED, 9, topic]).normal(size=VOCABULARY)
    chances = np.exp(grammar + preference).cumsum(axis=1)
    random, tokens = np.random.default_rng([SEED, 10, topic, held_out]), np.zeros((rows, LENGTH + 1), np.int64)
    for place in range(LENGTH):
        following = chances[tokens[:, place]]
        tokens[:, place + 1] = (following < random.random((rows, 1)) * following[:, -1:]).sum(axis=1)
    return tokens[:, 1:]


def _write(folder: Path) -> None:
    """A shard for each topic. A column that is never read gives rows their size, and so row groups that of a block."""
    rows = TOPIC_BLOCKS * BLOCK_ROWS
    unread = pa.repeat(pa.scalar(bytes(ROW_BYTES - LENGTH), pa.binary(ROW_BYTES - LENGTH)), rows)
    for topic in range(TOPICS):
        tokens = pa.FixedSizeListArray.from_arrays(_texts(topic, rows).astype(np.uint8).ravel(), LENGTH)
        pq.write_table(pa.table({"tokens": tokens, "unread": unread}), folder / f"{topic:02d}.parquet", BLOCK_ROWS)


class Model(torch.nn.Module):
    """Predicts a token from the one before it and the mean of all earlier ones, which tells the topic."""

    def __init__(self, width: int = 24) -> None:
        super().__init__()
        self.embedding = torch.nn.Embedding(VOCABULARY, width)
        self.layers = torch.nn.Sequential(
            torch.nn.Linear(2 * width, 2 * width), torch.nn.ReLU(), torch.nn.Linear(2 * width, VOCABULARY)
        )

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        last = self.embedding(tokens[:, :-1])
        earlier = last.cumsum(1) / torch.arange(1, LENGTH)[:, None]
        logits = self.layers(torch.cat([last, earlier], 2))
        return torch.nn.functional.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())


def _train(batches: Iterable[riffle.Batch], seed: int, held_out: torch.Tensor) -> list[float]:
    """The held-out loss after half of a pass and after all. The learning rate falls to 0 in the second half."""
    torch.manual_seed(seed)
    model, losses = Model(), []
    optimizer = torch.optim.Adam(model.parameters(), 0.01, fused=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min(1, 2 - 2 * step / STEPS))
    for batch in batches:
        optimizer.zero_grad()
        model(torch.from_numpy(batch["tokens"]).long()).backward()
        optimizer.step()
        schedule.step()
        if (batch.step + 1) % (STEPS // 2) == 0:
            losses.append(model(held_out).item())
    if len(losses) != 2:
        raise Failed(f"a pass did not have {STEPS} steps")
    return losses


def loss_by_window(run: Run) -> Iterator[Figure]:
    """Each seed gives the model's first weights and the order, so windows are compared seed by seed."""
    torch.set_num_threads(1)
    folder, losses = made_once(run.work / "data/sorted-by-topic", _write), {}
    held_out = torch.from_numpy(np.concatenate([_texts(topic, 256, held_out=True) for topic in range(TOPICS)]))
    for window in WINDOWS:
        source = {"path": str(folder), "columns": ["tokens"], "shuffle": {"window": window}}
        with serve(Setup({"sources": [source]}, ["--memory", "2GiB"])) as server:
            found = []
            for seed in range(SEEDS):
                with riffle.Stream(RECIPE_NAME, BATCH_SIZE, server=server.address, seed=seed) as stream:
                    found.append(_train(stream, seed, held_out))
        losses[window] = np.array(found).T
        for when, own, perfect in zip(("half a pass", "a pass"), losses[window], losses["all"], strict=True):
            excess = 100 * (own / perfect - 1)
            detail = f"± {stdev(excess):.2f}; loss {mean(own):.4f} ± {stdev(own):.4f}, over {SEEDS} seeds"
            name = f"window {window}, after {when}: held-out loss above a perfect shuffle's, %"
            yield Figure(name, float(mean(excess)), detail=detail)
