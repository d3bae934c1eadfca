import os
from pathlib import Path

import pytest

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
