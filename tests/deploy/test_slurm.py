import os
import re
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest

from tests.deploy.isolation import ROOT, isolated, run, tool, wait_for
from tests.deploy.stand_ins import DEPLOY, expected_model, name_hosts, write_numbers

STEPS = 300


def start_slurm(folder):
    """One node, on loopback. Its daemons end with the test's namespaces."""
    socket.sethostname("node")
    run(tool("ip"), "address", "add", "127.0.0.2/8", "dev", "lo")  # or glibc tells Slurm that there is no IPv4
    name_hosts(folder, {"node": "127.0.0.1"})
    for name in ("state", "spool"):
        (folder / name).mkdir(parents=True)
    (folder / "munge.key").write_bytes(os.urandom(64))
    (folder / "munge.key").chmod(0o600)
    (folder / "slurm.conf").write_text(f"""
        ClusterName=test
        SlurmctldHost=node(127.0.0.1)
        SlurmUser=root
        AuthInfo=socket={folder}/munge.socket,cred_expire=10
        StateSaveLocation={folder}/state
        SlurmdSpoolDir={folder}/spool
        SlurmctldPidFile={folder}/slurmctld.pid
        SlurmdPidFile={folder}/slurmd.pid
        ProctrackType=proctrack/linuxproc
        TaskPlugin=task/none
        MpiDefault=none
        MailProg=/bin/true
        KillWait=5
        SelectType=select/cons_tres
        SlurmdParameters=config_overrides
        SchedulerParameters=sched_interval=2
        CommunicationParameters=NoInAddrAny,NoCtldInAddrAny
        NodeName=node NodeAddr=127.0.0.1 CPUs=4
        PartitionName=all Nodes=node Default=YES
    """)
    os.environ["SLURM_CONF"] = str(folder / "slurm.conf")
    files = [
        f"--{flag}={folder}/munge.{flag.removesuffix('-file')}"
        for flag in ("key-file", "pid-file", "seed-file", "socket")
    ]
    subprocess.Popen([tool("munged"), "--foreground", "--force", *files])
    wait_for((folder / "munge.socket").exists, "munge")
    for daemon in ("slurmctld", "slurmd"):
        subprocess.Popen([tool(daemon), "-D"])
    wait_for(lambda: b"idle" in subprocess.run(["sinfo"], capture_output=True).stdout, "the node")


@isolated("munged", "slurmctld", "slurmd", "sbatch", "openssl")
def test_a_requeued_job_resumes_exactly(tmp_path):
    start_slurm(tmp_path / "slurm")
    recipe, folder, log = write_numbers(tmp_path), tmp_path / "a run", tmp_path / "job.log"
    os.environ["PATH"] = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    training = ["python", ROOT / "deploy" / "train.py", "mix", folder, f"--steps={STEPS}", "--step-seconds=0.05"]
    script = DEPLOY / "slurm" / "train.sbatch"
    job = run("sbatch", "--parsable", "--ntasks=2", f"--output={log}", script, recipe, folder, *training).strip()

    def state():
        time.sleep(1)  # spares the controller
        found = re.search(r"JobState=(\w+)", run("scontrol", "show", "job", job))[1]
        printed = log.read_text() if log.exists() else ""
        assert found != "FAILED" and "srun: error: Unable" not in printed, printed
        return found

    wait_for(lambda: state() and len(list(folder.glob("rank-*.json"))) == 2, "both ranks' first checkpoints")
    run("scontrol", "requeue", job)
    wait_for(lambda: state() == "PENDING", "the job to be requeued")
    wait_for(lambda: state() == "COMPLETED", "the job's second run")

    starts = [int(step) for step in re.findall(r"starting at step (\d+)", log.read_text())]
    assert [0 < step < STEPS for step in starts] == [False, False, True, True]
    models = re.findall(rf"finished at step {STEPS} with model (\w+)", log.read_text())
    assert sorted(models) == sorted(expected_model(recipe, STEPS, rank, 2) for rank in range(2))
    assert not list(folder.glob("tls-*"))


@pytest.mark.slow
def test_the_scripts_pass_shellcheck():
    run(tool("shellcheck"), DEPLOY / "slurm" / "train.sbatch", DEPLOY / "kubernetes" / "make-secrets.sh")
