import re
import urllib.request

import pytest
import yaml

import riffle
from tests.deploy.isolation import run, tool
from tests.deploy.stand_ins import DEPLOY, write_numbers
from tests.support.servers import free_port

ALERTS, TESTS = DEPLOY / "prometheus" / "alerts.yaml", DEPLOY / "prometheus" / "alerts_test.yaml"


def test_promtool_accepts_the_rules_and_each_passes_its_test():
    run(tool("promtool"), "check", "rules", ALERTS)
    run(tool("promtool"), "test", "rules", TESTS)
    tested = {
        case["alertname"] for test in yaml.safe_load(TESTS.read_text())["tests"] for case in test["alert_rule_test"]
    }
    assert tested == set(re.findall(r"alert: (\w+)", ALERTS.read_text()))


def test_a_server_has_every_metric_that_the_rules_name(serve, tmp_path):
    metrics = f"127.0.0.1:{free_port()}"
    server = serve(write_numbers(tmp_path), "--metrics", metrics)
    with riffle.Stream("mix", 8, server=server.address) as stream:
        next(iter(stream))
        with pytest.raises(riffle.RecipeError):  # calls are counted when they end
            next(iter(riffle.Stream("unknown", 8, server=server.address)))
        page = (
            urllib.request.build_opener(urllib.request.ProxyHandler({}))
            .open(f"http://{metrics}/metrics")
            .read()
            .decode()
        )
    named = set(re.findall(r"\b(?:riffle|process)_\w+", ALERTS.read_text()))
    assert named <= set(re.findall(r"^\w+", page, re.MULTILINE))
