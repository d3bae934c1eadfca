import base64
import json
import subprocess

import grpc
import yaml
from grpc_health.v1.health_pb2 import HealthCheckRequest
from grpc_health.v1.health_pb2_grpc import HealthStub

from riffle_server.recipe.sizes import parse_size
from tests.deploy.isolation import isolated, run, tool, wait_for
from tests.deploy.stand_ins import DEPLOY, expected_model, make_secrets, name_hosts, start, wait_until_listening
from tests.support.s3 import BUCKET, S3Server


def with_training_job(folder):
    file = make_secrets(folder) / "kustomization.yaml"
    file.write_text(file.read_text().replace("replicas.yaml]", "replicas.yaml, training-job.yaml]"))
    return folder


def start_api_server(folder):
    """Gives the start of a kubectl command that talks to it."""
    run("openssl", "genrsa", "-out", folder / "accounts.key")
    (folder / "tokens.csv").write_text("test-token,admin,1,system:masters\n")
    subprocess.Popen([tool("etcd"), f"--data-dir={folder}/etcd"], stderr=subprocess.DEVNULL)
    flags = f"""
        --etcd-servers=http://127.0.0.1:2379 --bind-address=127.0.0.1 --advertise-address=127.0.0.1
        --endpoint-reconciler-type=none --service-cluster-ip-range=10.96.0.0/24 --cert-dir={folder}
        --token-auth-file={folder}/tokens.csv --service-account-issuer=test
        --service-account-key-file={folder}/accounts.key --service-account-signing-key-file={folder}/accounts.key
    """
    subprocess.Popen([tool("kube-apiserver"), *flags.split()])
    kubectl = [tool("kubectl"), "--kubeconfig=/dev/null", "--server=https://127.0.0.1:6443", "--token=test-token"]
    kubectl += [f"--certificate-authority={folder}/apiserver.crt", f"--cache-dir={folder}/cache"]
    wait_for(lambda: not subprocess.run([*kubectl, "get", "--raw=/readyz"], capture_output=True).returncode, "the API")
    return kubectl


@isolated("etcd", "kube-apiserver", "kubectl", "openssl")
def test_the_api_server_accepts_the_manifests_without_a_warning(tmp_path):
    kubectl, folder = start_api_server(tmp_path), with_training_job(tmp_path / "kubernetes")
    apply = [*kubectl, "apply", "--validate=strict", "--warnings-as-errors", "-k", folder]
    assert run(*apply).count(" created\n") == 12

    manifest = folder / "replicas.yaml"
    manifest.write_text(manifest.read_text().replace("readinessProbe", "readynessProbe"))
    assert b"readynessProbe" in subprocess.run(apply, capture_output=True).stderr


def start_pod(root, workload, objects, index=0):
    """Does what a kubelet would: fills the volumes and the environment, and starts the command."""

    def data_of(kind, name):
        [data] = [each["data"] for each in objects if (each["kind"], each["metadata"]["name"]) == (kind, name)]
        return {key: base64.b64decode(value).decode() if kind == "Secret" else value for key, value in data.items()}

    pod = workload["spec"]["template"]["spec"]
    [container], volumes = pod["containers"], {volume["name"]: volume for volume in pod["volumes"]}
    for mount in container["volumeMounts"]:
        volume, folder = volumes[mount["name"]], root / mount["mountPath"].lstrip("/")
        folder.mkdir(parents=True, exist_ok=True)
        files = data_of("Secret", volume["secret"]["secretName"]) if "secret" in volume else {}
        files |= data_of("ConfigMap", volume["configMap"]["name"]) if "configMap" in volume else {}
        for name, text in files.items():
            (folder / name).write_text(text)
    variables = {}
    for source in container.get("envFrom", ()):
        [(reference, named)] = source.items()
        variables |= data_of("Secret" if reference == "secretRef" else "ConfigMap", named["name"])
    for each in container.get("env", ()):
        secret = each.get("valueFrom", {}).get("secretKeyRef")
        variables[each["name"]] = (
            data_of("Secret", secret["name"])[secret["key"]] if secret else each.get("value", index)
        )
    (root / "opt").mkdir()
    (root / "opt/riffle").symlink_to(DEPLOY)
    return start(root, container.get("command", ["riffle"]) + container.get("args", []), variables)


@isolated("kubectl", "openssl")
def test_the_pods_commands_pass_their_probes_and_train(tmp_path, monkeypatch):
    with S3Server() as s3:
        for source in ("web", "code"):
            s3.put(
                f"s3://{BUCKET}/{source}/0.jsonl", "".join(json.dumps({source: n}) + "\n" for n in range(99)).encode()
            )
        monkeypatch.setenv("AWS_ENDPOINT_URL", s3.endpoint)
        built = run(tool("kubectl"), "kustomize", with_training_job(tmp_path / "kubernetes"))
        monkeypatch.delenv("AWS_ENDPOINT_URL")
        objects = list(yaml.safe_load_all(built.replace("my-bucket", BUCKET)))
        by_kind = {each["kind"]: each for each in objects}
        wait_until_listening(start_pod(tmp_path / "replica", by_kind["Deployment"], objects))

        [container] = by_kind["Deployment"]["spec"]["template"]["spec"]["containers"]
        for kind in ("startup", "readiness", "liveness"):
            with grpc.insecure_channel(f"127.0.0.1:{container[f'{kind}Probe']['grpc']['port']}") as channel:
                answer = HealthStub(channel).Check(HealthCheckRequest(), timeout=60, wait_for_ready=True)
            assert answer.status == answer.SERVING

        name_hosts(tmp_path, {"riffle.riffle.svc": "127.0.0.1"})
        by_kind["Job"]["spec"]["template"]["spec"]["containers"][0]["args"] = ["--steps=30", "--step-seconds=0"]
        printed = start_pod(tmp_path / "rank", by_kind["Job"], objects, index=1).communicate()[0]
        monkeypatch.setenv("AWS_ENDPOINT_URL", s3.endpoint)
        assert printed.split()[-1] == expected_model(tmp_path / "replica/etc/riffle/recipes/mix.yaml", 30, 1, 2)


def test_the_resources_leave_room_around_the_budgets():
    *_, deployment = yaml.safe_load_all((DEPLOY / "kubernetes" / "replicas.yaml").read_text())
    [container] = deployment["spec"]["template"]["spec"]["containers"]
    flags = dict(each.split("=") for each in container["args"] if "=" in each)
    for amounts in container["resources"].values():
        assert parse_size(amounts["memory"] + "B") >= 1.5 * parse_size(flags["--memory"])
        assert parse_size(amounts["ephemeral-storage"] + "B") >= 1.1 * parse_size(flags["--disk"])
