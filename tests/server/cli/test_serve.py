import json
import signal

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

import riffle
from riffle.v1 import riffle_pb2 as pb
from tests.server.service.helpers import (
    announced,
    eventually,
    get,
    job_in,
    open_request,
    plain_channel,
    raw_read,
    status,
    take,
    write_recipes,
    write_rows,
)
from tests.support.servers import run_riffle, write_recipe


def test_a_certificate_that_cannot_be_used_gives_one_line(tmp_path):
    flags = ["--listen", "127.0.0.1:0", "--tls-cert", tmp_path / "cert", "--tls-key", tmp_path / "key"]
    result = run_riffle("serve", write_recipes(tmp_path, "mix"), *flags)
    assert (result.returncode, result.stdout, result.stderr.count("\n")) == (1, "", 1)
    assert result.stderr.startswith("RecipeError: cannot use --tls-cert")


def test_a_folder_of_data_is_refused_and_served_once_it_has_the_recipe_that_the_error_gives(tmp_path, serve):
    write_rows(tmp_path / "data" / "train" / "a.jsonl", range(2))
    result = run_riffle("serve", tmp_path / "data", "--listen", "127.0.0.1:0")
    assert (result.returncode, result.stdout) == (1, "")
    assert result.stderr.startswith("RecipeError: there is no recipe in")
    advice = result.stderr.split("mix.yaml with `")[1].partition("`")[0]
    (tmp_path / "data" / "mix.yaml").write_text(advice.replace("PATH_TO_DATA", "train"))
    with riffle.Stream("mix", 2, server=serve(tmp_path / "data").address) as stream:
        assert sorted(take(stream, 1)) == ["web-0", "web-1"]


def test_a_live_unix_socket_is_not_stolen_and_a_dead_one_is_taken_over(tmp_path, tmp_path_factory, serve):
    recipes, address = write_recipes(tmp_path, "mix"), f"unix:{tmp_path_factory.mktemp('s')}/s"
    server = serve(recipes, "--max-consumers", "2", listen=address)
    second = run_riffle("serve", recipes, "--listen", address)
    assert second.returncode == 1
    assert "in use" in second.stderr
    assert status(address)["server"]["max_consumers"] == 2
    server.kill()
    assert status(server.start().address)["jobs"] == []


def test_a_full_server_refuses_and_sigterm_drains(tmp_path, serve):
    access = write_recipe(tmp_path / "access.yaml", [{"secret": "0123456789abcdef", "recipes": ["*"]}])
    flags = ["--max-consumers", "2", "--metrics", "127.0.0.1:0", "--health", "127.0.0.1:0"]
    server = serve(write_recipes(tmp_path, "mix"), *flags)
    url, health = announced(server, "metrics"), announced(server, "health")
    with (
        plain_channel(server.address) as channel,
        raw_read(server.address, open_request(job="run"), pb.Request(start=pb.Start())) as call,
    ):
        while not next(call).HasField("span"):
            pass
        with riffle.Stream("mix", 2, server=server.address, job="second") as stream:
            with pytest.raises(riffle.Unavailable, match="--max-consumers"):
                riffle.Stream("mix", 2, server=server.address)
            take(stream, 7)
            stream.commit("a")
            eventually(lambda: job_in(status(server.address), "second")["step"] == 7)
            watch = health_pb2_grpc.HealthStub(channel).Watch(health_pb2.HealthCheckRequest(), timeout=100)
            assert next(watch).status == health_pb2.HealthCheckResponse.SERVING
            assert get(f"{url}/healthz")[0] == "serving\n"
            with plain_channel(health) as probes:
                assert health_pb2_grpc.HealthStub(probes).Check(health_pb2.HealthCheckRequest()).status == 1
                assert (
                    probes.unary_unary("/riffle.v1.Riffle/Status").future(b"").code() == grpc.StatusCode.UNIMPLEMENTED
                )
            server.process.send_signal(signal.SIGTERM)
            assert next(watch).status == health_pb2.HealthCheckResponse.NOT_SERVING
            with pytest.raises(grpc.RpcError) as ending:
                list(call)
            assert ending.value.code() == grpc.StatusCode.UNAVAILABLE
            assert server.process.wait(60) == 0
    assert {json.loads(line)["level"] for line in server.log.read_text().splitlines()} == {"info", "warning"}

    server.kill()
    server.flags = ["--access", access]
    restarted = riffle.Server(server.start().address, secret="0123456789abcdef")
    assert {job["job"]: job["step"] for job in status(restarted)["jobs"]} == {"run": 0, "second": 7}
    with plain_channel(server.address) as channel:  # only health needs no secret
        assert health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest()).status == 1
        reflect = channel.stream_stream("/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo")
        assert reflect(iter([b""])).code() == grpc.StatusCode.UNAUTHENTICATED
