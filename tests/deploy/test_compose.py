import json
import urllib.request
from pathlib import Path

from tests.deploy.isolation import isolated, run, tool, wait_for
from tests.deploy.stand_ins import DEPLOY, first_batches, name_hosts, start, wait_until_listening

ADDRESSES = {"s3": "127.0.0.2", "replica-1": "127.0.0.3", "replica-2": "127.0.0.4"}


def start_service(folder, services, name, program=None):
    """`program` is the image's entry point. Each service has an address of its own, as its container would."""
    service, root = services[name], folder / name
    for volume in service["volumes"]:
        target = root / volume["target"].lstrip("/")
        target.parent.mkdir(parents=True, exist_ok=True)
        target.symlink_to(Path(volume["source"]).resolve(strict=True)) if volume["type"] == "bind" else target.mkdir()
    command = [
        each.replace("0.0.0.0", ADDRESSES.get(name, "")) for each in service.get("entrypoint") or service["command"]
    ]
    variables = service.get("environment", {}) | {"XDG_CACHE_HOME": "/var/cache", "HOME": "/var"}
    return start(root, command, variables, program=program, cwd=root)


def from_prometheus(path):
    try:
        return json.load(urllib.request.urlopen(f"http://127.0.0.1:9090/api/v1/{path}"))["data"]
    except OSError:
        return None


@isolated("docker-compose", "weed", "prometheus")
def test_compose_accepts_the_file_and_its_services_work_together(tmp_path, monkeypatch):
    monkeypatch.setenv("S3_SECRET", "chosen-secret")
    file = DEPLOY / "compose" / "compose.yaml"
    services = json.loads(run(tool("docker-compose"), "-f", file, "config", "--format=json"))["services"]
    assert {port["host_ip"] for service in services.values() for port in service.get("ports", ())} == {"127.0.0.1"}

    name_hosts(tmp_path, ADDRESSES)
    start_service(tmp_path, services, "s3", tool("weed"))
    assert start_service(tmp_path, services, "fill").wait(300) == 0
    for name in ("replica-1", "replica-2"):
        wait_until_listening(start_service(tmp_path, services, name, "riffle"))
    start_service(tmp_path, services, "prometheus", tool("prometheus"))

    for name, value in services["fill"]["environment"].items():
        monkeypatch.setenv(name, value)
    recipe = DEPLOY / "compose" / "recipes" / "mix.yaml"
    assert first_batches("mix", "replica-1,replica-2") == first_batches(recipe, "local")
    query = "query?query=riffle_sent_samples_total>0"
    wait_for(lambda: len((from_prometheus(query) or {}).get("result", ())) == 2, "Prometheus to see both replicas send")
    assert [group["name"] for group in from_prometheus("rules")["groups"]] == ["riffle"]
