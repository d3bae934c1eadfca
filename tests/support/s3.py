"""A real S3 server on loopback: SeaweedFS, or moto where that is not installed.

with S3Server() as s3:
    url = s3.upload(folder)
"""

import contextlib
import importlib.util
import json
import os
import random
import signal
import socket
import subprocess
import sys
import tempfile
import time
import uuid
import warnings
from pathlib import Path

import botocore.session
import psutil
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError

from tests.support.tools import find_tool

BUCKET = "riffle"
KEY, SECRET = "dummy", "dummysecret"
SPARE_KEY, SPARE_SECRET = "spare-key", "spare-secret"  # as good as the first, for tests that renew credentials
REGION = "us-east-1"

# Runs the server, and kills their process group when standard input closes, which it does however the parent ends.
_KEEPER = """
import os, signal, subprocess, sys, threading
server = subprocess.Popen(sys.argv[1:], stdin=subprocess.DEVNULL)
threading.Thread(target=lambda: (server.wait(), os._exit(1)), daemon=True).start()
sys.stdin.read()
os.killpg(0, signal.SIGKILL)
"""


class S3Server:
    def __enter__(self):
        for _ in range(5):
            self._start()
            if not self._is_spinning():
                return self
            self._stack.close()
        raise RuntimeError("The S3 server is busy with nothing to do, after every start.")

    def _is_spinning(self):
        """A race at the start of SeaweedFS 4.18 can leave it sending itself megabytes a second, on a whole core."""
        [server] = psutil.Process(self._process.pid).children()
        before = server.io_counters().write_chars
        time.sleep(0.3)
        return server.io_counters().write_chars - before > 100_000

    def _start(self):
        with contextlib.ExitStack() as stack:
            self._folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="riffle-s3-")))
            self._ports = _free_ports(4)
            self.endpoint = f"http://127.0.0.1:{self._ports[0]}"
            self.options = {"endpoint_url": self.endpoint, "key": KEY, "secret": SECRET, "region_name": REGION}
            self.env = {
                "AWS_ENDPOINT_URL": self.endpoint,
                "AWS_ACCESS_KEY_ID": KEY,
                "AWS_SECRET_ACCESS_KEY": SECRET,
                "AWS_DEFAULT_REGION": REGION,
                "AWS_EC2_METADATA_DISABLED": "true",
            }
            weed = find_tool("weed")
            self.is_real = weed is not None  # moto checks no signatures
            self._process = subprocess.Popen(
                [sys.executable, "-c", _KEEPER, *(self._seaweed(weed) if weed else self._moto())],
                cwd=self._folder,
                env=os.environ | {"HOME": str(self._folder), "TMPDIR": str(self._folder)},
                stdin=subprocess.PIPE,
                stdout=stack.enter_context((self._folder / "log").open("wb")),
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )
            stack.callback(self._kill)
            self.client = self._connect(attempts=1)
            self._wait_until_writable()
            self.client = self._connect(attempts=6)  # SeaweedFS now and then leaves a write unanswered
            self._stack = stack.pop_all()

    def __exit__(self, *_):
        self._stack.close()

    def new_prefix(self):
        """A URL that nothing is stored under, with no slash at its end."""
        return f"s3://{BUCKET}/{uuid.uuid4().hex[:12]}"

    def put(self, url, data):
        self.client.put_object(**_address(url), Body=data)

    def delete(self, url):
        self.client.delete_object(**_address(url))

    def upload(self, local):
        """Copies a folder or a file to a new prefix, and returns the copy's URL."""
        local = Path(local)
        url = f"{self.new_prefix()}/{local.name}"
        if local.is_file():
            self.put(url, local.read_bytes())
        for path in local.rglob("*"):
            if path.is_file():
                self.put(f"{url}/{path.relative_to(local).as_posix()}", path.read_bytes())
        return url

    def _seaweed(self, weed):
        credentials = [{"accessKey": KEY, "secretKey": SECRET}, {"accessKey": SPARE_KEY, "secretKey": SPARE_SECRET}]
        identity = {"name": "test", "credentials": credentials, "actions": ["Admin", "Read", "Write", "List"]}
        (self._folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
        (self._folder / "data").mkdir()
        s3, master, volume, filer = self._ports
        flags = f"""
            -dir=data -ip=127.0.0.1 -ip.bind=127.0.0.1
            -master.port={master} -master.telemetry=false -master.peers=none -master.volumeSizeLimitMB=1024
            -volume.port={volume} -volume.max=100 -volume.preStopSeconds=0 -volume.minFreeSpace=100MiB
            -filer -filer.port={filer} -filer.localSocket=filer.sock
            -s3 -s3.port={s3} -s3.port.iceberg=0 -s3.localSocket=s3.sock -s3.config=s3.json
        """
        return [weed, "server", *flags.split()]

    def _moto(self):
        if not importlib.util.find_spec("moto"):
            raise RuntimeError('No S3 server: install seaweedfs from conda-forge, or pip install "moto[server]".')
        warnings.warn("SeaweedFS (weed) is not installed, so S3 is played by moto.", stacklevel=1)
        return [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(self._ports[0])]

    def _connect(self, attempts):
        retries = {"total_max_attempts": attempts}
        return botocore.session.Session().create_client(
            "s3",
            REGION,
            endpoint_url=self.endpoint,
            aws_access_key_id=KEY,
            aws_secret_access_key=SECRET,
            config=Config(retries=retries, read_timeout=30, request_checksum_calculation="when_required"),
        )

    def _wait_until_writable(self):
        deadline = time.monotonic() + 90
        while self._process.poll() is None and time.monotonic() < deadline:
            with contextlib.suppress(BotoCoreError, ClientError):
                with contextlib.suppress(ClientError):  # an earlier round may have made it
                    self.client.create_bucket(Bucket=BUCKET)
                for _ in range(2):  # SeaweedFS holds the second write until its 15 seconds of warming up are over
                    self.put(f"s3://{BUCKET}/ready", b"ready")
                return
            time.sleep(0.1)
        raise RuntimeError(f"The S3 server did not start:\n{(self._folder / 'log').read_text()[-3000:]}")

    def _kill(self):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)  # SeaweedFS takes half a minute over SIGTERM
        self._process.stdin.close()
        self._process.wait()
        for port in self._ports:  # it leaves these behind, whatever TMPDIR says
            for leftover in Path("/tmp").glob(f"seaweedfs-*-grpc-{port + 10_000}.sock"):
                leftover.unlink(missing_ok=True)


def _address(url):
    bucket, _, key = url.removeprefix("s3://").partition("/")
    return {"Bucket": bucket, "Key": key}


def _free_ports(count):
    """SeaweedFS also listens 10,000 above each port. Both stay below those that the kernel hands out."""
    ports = []
    for port in random.SystemRandom().sample(range(12_000, 22_000), 500):
        with contextlib.suppress(OSError), socket.socket() as low, socket.socket() as high:
            low.bind(("127.0.0.1", port))
            high.bind(("127.0.0.1", port + 10_000))
            ports.append(port)
        if len(ports) == count:
            return ports
    raise RuntimeError("There are no free ports for the S3 server.")
