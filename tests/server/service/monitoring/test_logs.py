import json
import subprocess
import sys

PROGRAM = """
import logging
from riffle_server.service.monitoring.logs import set_up_logs

set_up_logs(logging.INFO)
log = logging.getLogger("grpc._cython.cygrpc")
log.error("ExecuteBatchError raised in core by servicer method [/riffle.v1.Riffle/Read]")
log.error("Unexpected [KeyError] raised by servicer method [/riffle.v1.Riffle/Read]")
"""


def test_a_client_that_hangs_up_as_its_call_ends_is_no_error_but_a_failing_handler_is():
    log = subprocess.run([sys.executable, "-c", PROGRAM], capture_output=True, text=True, check=True).stderr
    assert [json.loads(line)["message"].split()[0] for line in log.splitlines()] == ["Unexpected"]
