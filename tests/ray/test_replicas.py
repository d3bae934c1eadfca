import re
import subprocess
import sys
from itertools import islice

import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import trustme

import riffle
import riffle.ray
from riffle._transport.discovery import endpoints
from tests.deploy.isolation import ROOT, isolated, run, wait_for
from tests.ray.cluster import ray_cluster
from tests.support.servers import RIFFLE, run_riffle, write_recipe


def write_corpus(folder):
    """Forty blocks or so, which gives each replica some."""
    for shard in range(40):
        ids = range(shard * 1000, (shard + 1) * 1000)
        pq.write_table(pa.table({"id": ids, "text": [f"{n:1100}" for n in ids]}), folder / f"{shard}.parquet")
    return write_recipe(folder / "recipes" / "mix.yaml", {"sources": [{"path": "../*.parquet"}], "epoch": "endless"})


def ids_of(stream, steps):
    return [batch["id"].tolist() for batch in islice(stream, steps)]


def replicas_at(server):
    return {endpoint.target.removeprefix("ipv4:") for endpoint in endpoints(server)}


def hosts_of(replicas):
    return {address.rpartition(":")[0] for address in replicas}


def servers():
    return [
        each for each in psutil.process_iter(["cmdline"]) if "riffle_server.cli.replica" in (each.info["cmdline"] or ())
    ]


@isolated()
def test_a_stream_stays_exact_while_an_actor_and_then_a_node_is_killed(tmp_path):
    import ray

    from riffle.torch import DataLoader

    recipe = write_corpus(tmp_path)
    with ray_cluster(workers=2, cpus=2) as (cluster, nodes):
        server = run(
            RIFFLE, "ray", "start", recipe, "--replicas", 2, "--state", tmp_path / "state", "--insecure"
        ).strip()
        first = wait_for(lambda: len(found := replicas_at(server)) == 2 and found, "two replicas")
        assert hosts_of(first) == set(nodes), "one on each node"
        stream = riffle.Stream("mix", 500, server=server)
        received = ids_of(stream, 30)
        assert not ray.is_initialized()

        def read_until_replaced(old):
            def step():
                received.extend(ids_of(stream, 5))
                used = {call.endpoint.target.removeprefix("ipv4:") for call in stream._connection.calls}
                return len(used) == 2 and used != old and used

            return wait_for(step, "the stream to read from the restarted replica")

        servers()[0].parent().kill()
        second = read_until_replaced(first)
        wait_for(lambda: len(servers()) == 2, "the killed actor's server to end")

        doomed = min(hosts_of(second))
        cluster.remove_node(nodes[doomed], allow_graceful=False)
        wait_for(lambda: doomed not in hosts_of(replicas_at(server)), "Ray to miss the node")
        assert doomed not in hosts_of(read_until_replaced(second))

        # Forked workers of a process that is connected to Ray must find the replicas too.
        ray.init()
        received += ids_of(DataLoader(stream, transform=dict, num_workers=2, multiprocessing_context="fork"), 20)
        with riffle.Stream(recipe, 500, server="local") as reference:
            assert received == ids_of(reference, len(received))

        assert run(RIFFLE, "ray", "stop") == "Stopped 2 replicas.\n"
        wait_for(lambda: not servers(), "the servers to end")


@isolated()
def test_replicas_on_ray_keep_the_access_rules(tmp_path):
    recipe, authority = write_corpus(tmp_path), trustme.CA()
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    for name in ("corpus", "trainer"):
        authority.issue_cert(name).private_key_and_cert_chain_pem.write_to_path(tmp_path / f"{name}.pem")
    tls = {"tls_cert": tmp_path / "corpus.pem", "tls_key": tmp_path / "corpus.pem", "client_ca": tmp_path / "ca.pem"}
    with ray_cluster(workers=2, cpus=1):
        with pytest.raises(riffle.RecipeError, match=r"did not start on 10\.77.*--insecure"):
            riffle.ray.serve(recipe, name="corpus")
        with pytest.raises(riffle.Unavailable, match="Lower `replicas` or `cpus`"):
            riffle.ray.serve(recipe, 1, name="corpus", cpus=9, timeout=2, insecure=True)

        server = riffle.ray.serve(recipe, name="corpus", **tls)
        with pytest.raises(riffle.RecipeError, match="already run"):
            riffle.ray.serve(recipe, name="corpus", **tls)
        own = tmp_path / "trainer.pem"
        known = riffle.Server("ray:corpus", ca=tmp_path / "ca.pem", cert=own, key=own)
        with riffle.Stream("mix", 8, server=known) as stream, riffle.Stream(recipe, 8) as reference:
            assert ids_of(stream, 5) == ids_of(reference, 5)
        with pytest.raises((riffle.AccessDenied, riffle.Unavailable)):
            ids_of(riffle.Stream("mix", 8, server=riffle.Server(server, ca=tmp_path / "ca.pem", patience=1)), 1)
        assert riffle.ray.stop(server) == 2


@isolated()
def test_the_ray_train_example_learns_its_line(tmp_path):
    with ray_cluster(workers=2, cpus=2):
        printed = run(sys.executable, ROOT / "examples" / "ray_train.py", tmp_path)
    assert float(re.search(r"step 60: loss (\S+)", printed)[1]) < 1e-3


@isolated()
def test_without_a_cluster_the_command_says_so_and_a_stream_gives_up(tmp_path, monkeypatch):
    monkeypatch.setenv("RAY_TMPDIR", str(tmp_path))
    refused = run_riffle("ray", "start", tmp_path)
    assert (refused.returncode, "Traceback" in refused.stderr) == (1, False)
    assert "RAY_ADDRESS" in refused.stderr
    with pytest.raises(riffle.Unavailable, match="ray:riffle"):
        ids_of(riffle.Stream("mix", 8, server=riffle.Server("ray:riffle@127.0.0.1:6379", patience=0)), 1)


@pytest.mark.parametrize("wrong", [{"name": "a/b"}, {"name": "7470"}, {"replicas": 0}, {"cpus": -1}])
def test_wrong_arguments_are_refused_before_ray_is_asked(wrong):
    with pytest.raises(riffle.RecipeError, match=str(*wrong.values())):
        riffle.ray.serve("mix.yaml", **wrong)


def test_without_ray_the_command_gives_the_install_command():
    code = "import sys; sys.modules['ray'] = None; from riffle_server.cli.main import main; main()"
    done = subprocess.run([sys.executable, "-c", code, "ray", "stop"], capture_output=True, text=True)
    assert done.stderr == 'RecipeError: Ray is not installed: pip install "riffle-data[ray]"\n'
