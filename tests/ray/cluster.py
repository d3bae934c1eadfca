"""A real Ray cluster, for tests that are `isolated`."""

import contextlib
import os
import tempfile
from unittest import mock

import pytest

from tests.deploy.isolation import run, tool, wait_for

_AGENTS = ("metrics_agent", "metrics_export", "runtime_env_agent", "dashboard_agent_listen")
_PATIENT = {  # for a busy machine
    "RAY_raylet_start_wait_time_s": "120",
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


def _add_node(cluster, address, cpus):
    # A node gives up on agents that are slow to choose their ports, so they get fixed ones.
    first = 7000 + 10 * len(cluster.list_all_nodes())
    ports = {f"{name}_port": first + number for number, name in enumerate(_AGENTS)}
    small = {"object_store_memory": 80 << 20, "include_dashboard": False, "num_gpus": 0}
    from ray._private import services

    def get_node(*arguments, ask=services.get_node):
        """Ray's own wait for a new node is fixed, and too short for a busy machine."""

        def registered():
            with contextlib.suppress(RuntimeError):
                return ask(*arguments)

        return wait_for(registered, "the node to register", 180)

    with mock.patch.object(services, "get_node", get_node):
        return cluster.add_node(num_cpus=cpus, node_ip_address=address, **small, **ports)
