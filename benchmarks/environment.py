"""Where the benchmarks run: the peers' own Python, a network that is only loopback, and the machine's description."""

import json
import os
import platform
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import psutil

ROOT = Path(__file__).resolve().parent.parent
REQUIREMENTS = ROOT / "benchmarks/peers/requirements.txt"
REQUIREMENTS_NO_DEPS = ROOT / "benchmarks/peers/requirements-no-deps.txt"
TORCH = "torch==2.13.0"  # first and spelled so, or another package may choose a build with gigabytes of CUDA
OFFLINE = {
    "AWS_EC2_METADATA_DISABLED": "true",
    "DO_NOT_TRACK": "1",
    "HF_DATASETS_DISABLE_PROGRESS_BARS": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_OFFLINE": "1",
    "LITDATA_DISABLE_VERSION_CHECK": "1",
}
_ISOLATED = "RIFFLE_BENCH_ISOLATED"


def default_work() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "riffle-bench"


def peers_python(work: Path) -> Path:
    return work / "venv/bin/python"


def install_peers(work: Path) -> None:
    """Makes the peers' environment, unless it was made from the same requirements."""
    wanted = TORCH + REQUIREMENTS.read_text() + REQUIREMENTS_NO_DEPS.read_text()
    stamp = work / "venv/installed.txt"
    if stamp.exists() and stamp.read_text() == wanted:
        return
    print(f"Installing the peers in {stamp.parent}", file=sys.stderr)
    subprocess.run([sys.executable, "-m", "venv", stamp.parent], check=True)
    for arguments in [TORCH], ["-r", REQUIREMENTS], ["--no-deps", "-r", REQUIREMENTS_NO_DEPS]:
        subprocess.run([peers_python(work), "-m", "pip", "install", "--quiet", *arguments], check=True)
    stamp.write_text(wanted)


def is_isolated() -> bool:
    return _ISOLATED in os.environ


def isolate(work: Path) -> None:
    """Turns telemetry off, and starts this program again in a network namespace of its own where Linux allows one."""
    os.environ.update(OFFLINE, GRPC_VERBOSITY="ERROR", HF_HOME=str(work / "huggingface"))
    if is_isolated():
        return
    unshare = ["unshare", "-n" if os.geteuid() == 0 else "-rn", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
    try:
        subprocess.run([*unshare, "true"], check=True, capture_output=True)
    except (OSError, subprocess.CalledProcessError):
        print("No network namespace can be made here, so the peers run with the machine's network.", file=sys.stderr)
        return
    os.environ[_ISOLATED] = "1"
    os.execvp("unshare", [*unshare, sys.executable, *sys.orig_argv[1:]])


def machine() -> dict[str, object]:
    """Call this before anything runs: it also looks at whether other programs are using the cores."""
    models = [line for line in Path("/proc/cpuinfo").read_text().splitlines() if line.startswith("model name")]
    return {
        "processor": models[0].partition(":")[2].strip() if models else platform.machine(),
        "cores": len(os.sched_getaffinity(0)),
        "memory": f"{psutil.virtual_memory().total / 2**30:.0f} GiB",
        "system": f"{platform.system()} {platform.release()}",
        "python": platform.python_version(),
        "isolated": is_isolated(),
        "quiet": psutil.cpu_percent(interval=1) < 15,
    }


def versions(work: Path) -> dict[str, dict[str, str]]:
    found = {"Riffle": {name: metadata.version(name) for name in ("riffle-data", "grpcio", "numpy", "pyarrow")}}
    if peers_python(work).exists():
        listing = subprocess.run(
            [peers_python(work), "-m", "pip", "list", "--format=json"], capture_output=True, check=True
        )
        pinned = (REQUIREMENTS.read_text() + REQUIREMENTS_NO_DEPS.read_text()).split()
        names = {"numpy", "torch"} | {line.partition("==")[0] for line in pinned if "==" in line}
        found["Peers"] = {one["name"]: one["version"] for one in json.loads(listing.stdout) if one["name"] in names}
    return found
