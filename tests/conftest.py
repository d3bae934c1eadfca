import os
import tempfile
from pathlib import Path

import pytest

from riffle._local.private import Lease
from tests.support.release import Release
from tests.support.servers import ServerProcess

# Set before anything imports botocore, and inherited by every process that a test starts.
os.environ.update(
    AWS_EC2_METADATA_DISABLED="true",
    AWS_ACCESS_KEY_ID="dummy",
    AWS_SECRET_ACCESS_KEY="dummysecret",
    AWS_DEFAULT_REGION="us-east-1",
    HF_HUB_DISABLE_TELEMETRY="1",
    RAY_USAGE_STATS_ENABLED="0",
)


@pytest.fixture(scope="session")
def shared_data():
    """Real files written by other programs. They are kept beside the checkout, not in it."""
    folder = Path(__file__).resolve().parents[2] / "shared" / "data"
    if not folder.is_dir():
        pytest.skip(f"the real data files are not in {folder}")
    return folder


@pytest.fixture(scope="session")
def s3():
    """A real S3 server on loopback. Tests share it, so each works under a prefix of its own."""
    from tests.support.s3 import S3Server

    with S3Server() as server:
        yield server


@pytest.fixture(scope="session", autouse=True)
def _own_folders(tmp_path_factory):
    """Keeps private servers, their state and their cache apart from the user's."""
    home = tmp_path_factory.mktemp("home")
    with tempfile.TemporaryDirectory(prefix="rf") as sockets, pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("RIFFLE_")] + ["RANK", "WORLD_SIZE"]:
            patch.delenv(name, raising=False)
        patch.setenv("HF_HOME", os.environ.get("HF_HOME", str(Path.home() / ".cache" / "huggingface")))
        patch.setenv("XDG_CACHE_HOME", str(home / "cache"))
        patch.setenv("XDG_STATE_HOME", str(home / "state"))
        patch.setenv("XDG_RUNTIME_DIR", sockets)
        yield


@pytest.fixture(scope="session")
def private_server(_own_folders):
    """Keeps the private server alive, so that tests which use the default server do not each start one."""
    lease = Lease()
    lease.address()
    yield
    lease.close()


@pytest.fixture
def serve(tmp_path):
    """serve(recipe_file_or_folder, *flags) starts a server with empty state and cache, and kills it after the test."""
    servers = []

    def start(recipes, *flags, **options):
        servers.append(ServerProcess(recipes, tmp_path / f"server-{len(servers)}", *flags, **options))
        return servers[-1].start()

    yield start
    for server in servers:
        server.kill()


@pytest.fixture(scope="session")
def release(tmp_path_factory, _own_folders):
    try:
        return Release(tmp_path_factory.mktemp("release"))
    except (LookupError, FileNotFoundError) as error:
        pytest.skip(f"release 1.0 cannot be run: {error}")
