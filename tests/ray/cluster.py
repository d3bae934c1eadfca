"""A real Ray cluster, for tests that are `isolated`."""

import contextlib
import os
import tempfile

import pytest

from tests.deploy.isolation import run, tool

_PATIENT = {  # for a busy machine
    "RAY_agent_register_timeout_ms": "300000",
    "RAY_worker_register_timeout_seconds": "300",
}


@contextlib.contextmanager
def ray_cluster(workers, cpus):
    """A head without CPUs and some worker nodes, each at an address of its own. Gives the cluster and those nodes."""
    ray = pytest.importorskip("ray", reason='Ray is missing: pip install "riffle-data[ray]"')
    from ray.cluster_utils import Cluster

    addresses = [f"10.77.0.{number + 1}" for number in range(workers + 1)]
    for address in addresses:
        run(tool("ip"), "address", "add", f"{address}/32", "dev", "lo")
    with tempfile.TemporaryDirectory(prefix="ray", ignore_cleanup_errors=True) as home:
        os.environ.update(_PATIENT, HOME=home, RAY_TMPDIR=home, RAY_USAGE_STATS_ENABLED="0")
        cluster = Cluster()
        _add_node(cluster, addresses[0], 0)
        nodes = {address: _add_node(cluster, address, cpus) for address in addresses[1:]}
        os.environ["RAY_ADDRESS"] = cluster.address
        try:
            yield cluster, nodes
        finally:
            ray.shutdown()
            cluster.shutdown()


def _add_node(cluster, address, cpus, attempts=5):
    """On a busy machine a new node may end itself: it gives its agents a fixed, short time to start."""
    small = {"object_store_memory": 80 << 20, "include_dashboard": False, "num_gpus": 0}
    try:
        return cluster.add_node(num_cpus=cpus, node_ip_address=address, **small)
    except Exception as error:  # Ray raises the bare class
        if attempts == 1 or "timed out during startup" not in str(error):
            raise
        return _add_node(cluster, address, cpus, attempts - 1)
