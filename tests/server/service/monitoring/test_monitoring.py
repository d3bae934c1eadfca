import json
import logging
import os
import re
import shutil
import subprocess
import urllib.error
from html.parser import HTMLParser
from pathlib import Path

import pytest
from prometheus_client.parser import text_string_to_metric_families

import riffle
from riffle.v1 import riffle_pb2 as pb
from riffle_server.service.access.recipes import ClientRecipes
from riffle_server.service.monitoring import metrics
from riffle_server.service.monitoring.logs import LineFormatter
from riffle_server.service.monitoring.report import report_of
from riffle_server.service.state import Resources, ServerState
from riffle_server.storage.secrets import remember
from tests.server.service.helpers import eventually, get, job_in, status, take
from tests.support.tools import find_tool

HOSTILE = """<script>document.title='x'</script><img src=x onerror="alert(1)"> "a" 'b' &amp; \\ {x}"""


def tool(name):
    return find_tool(name) or pytest.skip(f"{name} is not installed")


@pytest.fixture
def lagging(common):
    """An open job with a hostile name, whose rank 1 is 30 steps behind."""
    options = {"server": common.address, "job": HOSTILE, "world_size": 2}
    with riffle.Stream("mix", 2, rank=0, **options) as first, riffle.Stream("mix", 2, rank=1, **options) as second:
        ids = take(first, 50) + take(second, 20)
        for stream in (first, second):
            stream.commit("here")
        eventually(lambda: [each["step"] for each in job_in(status(common.address), HOSTILE)["consumers"]] == [50, 20])
        yield ids


def samples_in(text):
    return [sample for family in text_string_to_metric_families(text) for sample in family.samples]


def test_metrics_tell_what_happened_and_the_manual_explains_each(common, lagging):
    samples = samples_in(get(f"{common.url}/metrics")[0])
    own = {each.name: each.value for each in samples if each.labels.get("job_name", HOSTILE) == HOSTILE}
    assert [own[f"riffle_job_{name}"] for name in ("step", "lag_steps", "consumers")] == [50, 30, 2]
    assert own["riffle_sent_samples_total"] >= len(lagging)
    assert min(own["riffle_storage_read_bytes_total"], own["riffle_block_memory_bytes"]) > 0
    assert {"method": "Commit", "code": "OK"} in [each.labels for each in samples if each.name == "riffle_calls_total"]
    manual = (Path(__file__).parents[4] / "docs" / "monitoring.md").read_text()
    assert set(re.findall(r"`(riffle_\w+)`", manual)) == {name for name in own if name.startswith("riffle_")}


def test_promtool_accepts_the_metrics(common, lagging):
    text = get(f"{common.url}/metrics")[0]
    result = subprocess.run([tool("promtool"), "check", "metrics"], input=text, text=True, capture_output=True)
    assert (result.returncode, result.stderr) == (0, "")


def test_the_number_of_series_is_bounded(tmp_path):
    reply = pb.StatusReply()
    for number in range(3 * metrics.MOST_JOBS):
        reply.jobs.add(job=str(number), consumers=[pb.ConsumerStatus(connected=True)], places=[pb.Place()])
    state = ServerState(ClientRecipes(), Resources(str(tmp_path / "state"), tmp_path / "cache"))
    samples = samples_in(metrics.exposition(state, report_of(reply)).decode())
    assert len({each.labels["job_name"] for each in samples if "job_name" in each.labels}) == metrics.MOST_JOBS


def test_grpcurl_lists_the_service_and_calls_it(common, lagging):
    def grpcurl(*arguments):
        command = [tool("grpcurl"), "-plaintext", "-connect-timeout", "100", *arguments]
        return subprocess.run(command, text=True, capture_output=True, check=True).stdout

    assert {"riffle.v1.Riffle", "grpc.health.v1.Health"} <= set(grpcurl(common.address, "list").split())
    assert json.loads(grpcurl(common.address, "grpc.health.v1.Health/Check")) == {"status": "SERVING"}
    request = json.dumps({"recipe": {"name": "mix"}, "job": HOSTILE})
    reply = json.loads(grpcurl("-d", request, common.address, "riffle.v1.Riffle/Commits"))
    assert [each["label"] for each in reply["commits"]] == ["here"]


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.texts = set(), []
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)

    def handle_data(self, data):
        self.texts.append(data)


def check_page(text):
    page = Page(text)
    assert not page.tags & {"script", "img"}
    own = page.texts[page.texts.index(HOSTILE) :]
    ranks, web = own[own.index("Heard") + 1 :], own[own.index("web") :]
    assert (ranks[:4], ranks[7:11]) == (["0", "1", "50", "0"], ["1", "1", "20", "30"])
    assert web[2] == "60.0%"
    assert float(web[1].rstrip("%")) / 100 * 200 == pytest.approx(float(web[3]) * 30, abs=0.5)


def test_the_page_is_read_only_and_shows_a_hostile_name_as_text(common, lagging):
    text, headers = get(common.url)
    check_page(text)
    assert headers["Content-Security-Policy"].startswith("default-src 'none'; style-src 'sha256-")
    with pytest.raises(urllib.error.HTTPError, match="404"):
        get(f"{common.url}/../state")


def test_chromium_shows_the_page_within_its_policy(common, lagging, tmp_path):
    chromium = shutil.which("chromium") or pytest.skip("chromium is not installed")
    flags = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking --disable-sync"
    command = [chromium, *flags.split(), "--disable-component-update", f"--user-data-dir={tmp_path}"]
    command += ["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1", "--no-proxy-server"]
    command += ["--no-sandbox"] * (os.geteuid() == 0)  # it refuses to start as root otherwise
    result = subprocess.run(
        [*command, "--enable-logging=stderr", "--dump-dom", common.url], text=True, capture_output=True, timeout=200
    )
    check_page(result.stdout)
    assert "Content Security Policy" not in result.stderr


@pytest.mark.parametrize("as_json", [True, False])
def test_a_log_line_holds_no_credential_and_cannot_be_forged(as_json):
    remember("logged-credential")
    text = 'a\n{"level": "error"}\x1b[2J\u2028 logged-credential s3://user:password@bucket/a'
    line = LineFormatter(as_json).format(
        logging.makeLogRecord({"levelname": "INFO", "msg": "%s", "args": (text,), "job": text})
    )
    assert line.isprintable()
    assert "logged-credential" not in line
    assert "password" not in line
    if as_json:
        assert json.loads(line)["job"] == text.replace("logged-credential", "***").replace("user:password", "***")
