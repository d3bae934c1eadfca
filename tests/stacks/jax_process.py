"""One process of a JAX job, which runs the manual's loop on a table of logits for each token."""

import functools
import json
import os
import signal
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
from jax._src.lib import _jax
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import riffle
from tests.stacks.corpus import examples, note


@jax.jit
def descend(table, batch):
    def loss(table):
        scores = jax.nn.log_softmax(table[batch["input_ids"]])
        return -(jnp.take_along_axis(scores, batch["labels"][..., None] % 800, -1)[..., 0] * batch["loss_mask"]).sum()

    return table - jax.grad(loss)(table)


def main(index, port, run, folder, layout, kill_at):
    """`layout` has the numbers of the devices along "data" and "model". Each process has two."""
    _jax.make_gloo_tcp_collectives = functools.partial(_jax.make_gloo_tcp_collectives, hostname="127.0.0.1")
    jax.config.update("jax_num_cpu_devices", 2)
    address = f"127.0.0.1:{port}"
    jax.distributed.initialize(
        address, np.size(layout) // 2, index, cluster_detection_method="deactivate", coordinator_bind_address=address
    )
    mesh = Mesh(np.array(jax.devices())[np.array(layout)], ("data", "model"))
    everywhere = NamedSharding(mesh, PartitionSpec())

    def shards(batch):
        return [[each.index[0].start or 0, each.data.tolist()] for each in batch["input_ids"].addressable_shards]

    def train_step(params, batch):
        if scope["loader"].stream.step == kill_at:
            scope["manager"].wait_until_finished()
            multihost_utils.sync_global_devices("kill")
            os.kill(os.getpid(), signal.SIGKILL)
        whole = multihost_utils.process_allgather(batch, tiled=True)
        note(f"{run}.{index}", {"shards": shards(batch), "rows": whole["input_ids"][whole["valid"]].tolist()})
        return {"table": jax.device_put(descend(params["table"], batch), everywhere)}

    if kill_at:
        tiled = riffle.jax.DataLoader("tokens.yaml", 8, NamedSharding(mesh, PartitionSpec("data", "model")))
        note(f"tiled.{index}", multihost_utils.process_allgather(next(iter(tiled))["input_ids"], tiled=True).tolist())
    params = {"table": jax.jit(lambda: jnp.zeros((800, 800)), out_shardings=everywhere)()}
    names = {"riffle": riffle, "ocp": ocp, "train_step": train_step, "folder": Path(folder).resolve()}
    exec(*examples("JAX"), scope := globals() | names | {"mesh": mesh, "params": params})
    np.save(f"{run}.{index}.npy", scope["params"]["table"].addressable_data(0))


if __name__ == "__main__":
    main(*json.loads(sys.argv[1]))
