"""A real Ray cluster, for tests that are `isolated`."""

import contextlib
import os
import tempfile

import pytest

from tests.deploy.isolation import run, tool


@contextlib.contextmanager
def ray_cluster(workers, cpus):
    """A head without CPUs and some worker nodes, each at an address of its own. Gives the cluster and those nodes."""
    ray = pytest.importorskip("ray", reason='Ray is missing: pip install "riffle-data[ray]"')
    from ray.cluster_utils import Cluster

    addresses = [f"10.77.0.{number + 1}" for number in range(workers + 1)]
    for address in addresses:
        run(tool("ip"), "address", "add", f"{address}/32", "dev", "lo")
    with tempfile.TemporaryDirectory(prefix="ray", ignore_cleanup_errors=True) as home:
        os.environ.update(HOME=home, RAY_TMPDIR=home, RAY_USAGE_STATS_ENABLED="0", RAY_raylet_start_wait_time_s="120")
        cluster = Cluster()
        small = {"object_store_memory": 80 << 20, "include_dashboard": False, "num_gpus": 0}
        cluster.add_node(num_cpus=0, node_ip_address=addresses[0], **small)
        nodes = {
            address: cluster.add_node(num_cpus=cpus, node_ip_address=address, **small) for address in addresses[1:]
        }
        os.environ["RAY_ADDRESS"] = cluster.address
        try:
            yield cluster, nodes
        finally:
            ray.shutdown()
            cluster.shutdown()
