"""Feeds Ray Train workers from replicas on the same cluster.

    python examples/ray_train.py /shared/run

The folder must be one that every node has. The example writes its data and its model checkpoints there.
"""

import sys
import tempfile
from itertools import islice
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import ray.train
import ray.train.torch
import torch

import riffle
import riffle.ray

STEPS, SAVE_EVERY = 60, 20


def write_data(folder):
    """Points on the line y = 3x + 1."""
    (folder / "points").mkdir(parents=True, exist_ok=True)
    for shard in range(4):
        x = np.random.default_rng(shard).normal(size=1000).astype(np.float32)
        pq.write_table(pa.table({"x": x, "y": 3 * x + 1}), folder / "points" / f"{shard}.parquet")
    (folder / "line.yaml").write_text("sources: [{path: points}]\n")
    return folder / "line.yaml"


def train(config):
    model, saved = torch.nn.Linear(1, 1), {"data": None}
    if checkpoint := ray.train.get_checkpoint():  # after a failure
        with checkpoint.as_directory() as folder:
            saved = torch.load(Path(folder, "state.pt"))
        model.load_state_dict(saved["model"])
    parallel = ray.train.torch.prepare_model(model)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

    # The rank and the world size are torch.distributed's, which Ray Train has set up.
    with riffle.Stream("line", batch_size=16, server=config["server"], resume=saved["data"]) as stream:
        for batch in islice(stream, STEPS - stream.step):
            columns = batch.torch(ray.train.torch.get_device())
            loss = torch.nn.functional.mse_loss(parallel(columns["x"][:, None]), columns["y"][:, None])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            if stream.step % SAVE_EVERY == 0:
                save(model, batch.checkpoint, {"step": stream.step, "loss": loss.item()})


def save(model, data_checkpoint, metrics):
    """Every rank has the same data checkpoint, so one saves it."""
    with tempfile.TemporaryDirectory() as folder:
        checkpoint = None
        if ray.train.get_context().get_world_rank() == 0:
            torch.save({"model": model.state_dict(), "data": data_checkpoint}, Path(folder, "state.pt"))
            checkpoint = ray.train.Checkpoint.from_directory(folder)
        ray.train.report(metrics, checkpoint)


def main(folder):
    # `insecure` lets anyone who reaches the nodes read the data. docs/ray.md shows TLS and secrets.
    server = riffle.ray.serve(write_data(folder), replicas=2, name="example", state=folder / "state", insecure=True)
    try:
        trainer = ray.train.torch.TorchTrainer(
            train,
            train_loop_config={"server": server},
            scaling_config=ray.train.ScalingConfig(num_workers=2),
            run_config=ray.train.RunConfig(
                storage_path=str(folder / "models"), failure_config=ray.train.FailureConfig(max_failures=3)
            ),
        )
        print("step {step}: loss {loss:.6f}".format(**trainer.fit().metrics))
    finally:
        riffle.ray.stop(server)


if __name__ == "__main__":
    main(Path(sys.argv[1]).absolute())
