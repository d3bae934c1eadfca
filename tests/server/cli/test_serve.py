import json
import pickle
import signal

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

import riffle
from riffle.v1 import riffle_pb2 as pb
from riffle_server.service.shared import Settings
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
)
from tests.support.servers import run_riffle, write_recipe

TLS = {"tls_cert": "cert", "tls_key": "key"}


# Settings are only values: nothing in these tests binds or looks up an address.
@pytest.mark.parametrize("flag", ["listen", "metrics"])
@pytest.mark.parametrize("address", ["0.0.0.0:1", "[::]:1", "192.0.2.1:1", "riffle.invalid:1", "127.0.0.1.invalid:1"])
def test_listening_beyond_loopback_needs_tls_and_identity_or_insecure(flag, address):
    for too_little in [{}, TLS, {"access": "access"}]:
        with pytest.raises(riffle.RecipeError, match=f"--{flag} .*--insecure"):
            Settings(["recipes"], **{flag: address}, **too_little)
    for enough in [TLS | {"access": "access"}, TLS | {"client_ca": "ca"}]:
        assert Settings(["recipes"], **{flag: address}, **enough).exposure() is None
    assert address in Settings(["recipes"], **{flag: address}, insecure=True).exposure()


@pytest.mark.parametrize("address", ["127.0.0.1:0", "127.8.0.1:1", "localhost:1", "[::1]:1", "unix:/run/riffle"])
def test_loopback_needs_no_guard(address):
    settings = Settings(["recipes"], address, metrics=address)
    assert settings.exposure() is None
    assert pickle.loads(pickle.dumps(settings)) == settings


@pytest.mark.parametrize(
    "flags",
    [{"listen": text} for text in ("7470", ":7470", "localhost", "localhost:65536", "unix:", "http://localhost:1")]
    + [{"tls_cert": "cert"}, {"tls_key": "key"}, {"client_ca": "ca"}],
    ids=str,
)
def test_a_wrong_flag_is_named(flags):
    with pytest.raises(riffle.RecipeError, match="--" + next(iter(flags)).replace("_", "-")):
        Settings(["recipes"], **flags)


def test_a_certificate_that_cannot_be_used_gives_one_line(tmp_path):
    flags = ["--listen", "127.0.0.1:0", "--tls-cert", tmp_path / "cert", "--tls-key", tmp_path / "key"]
    result = run_riffle("serve", write_recipes(tmp_path, "mix"), *flags)
    assert (result.returncode, result.stdout, result.stderr.count("\n")) == (1, "", 1)
    assert result.stderr.startswith("RecipeError: cannot use --tls-cert")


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
