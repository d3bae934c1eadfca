"""The server's log: one line for each event, without credentials. JSON, unless a person is watching."""

from __future__ import annotations

import json
import logging
import sys
from datetime import UTC, datetime

from riffle_server.storage.secrets import redact

_STANDARD = {*vars(logging.makeLogRecord({})), "message", "asctime"}


def set_up_logs(level: int) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(LineFormatter(as_json=not sys.stderr.isatty()))
    handler.addFilter(_is_news)
    logging.basicConfig(level=logging.WARNING, handlers=[handler], force=True)
    logging.getLogger("riffle_server").setLevel(level)
    logging.captureWarnings(True)


def _is_news(record: logging.LogRecord) -> bool:
    """gRPC logs an error if a client hangs up just as its call ends. Clients do that whenever they seek or close."""
    return not (record.name.startswith("grpc.") and str(record.msg).startswith("ExecuteBatchError raised in core"))


def printable(text: str) -> str:
    """Users' text can neither start a line nor steer a terminal."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


class LineFormatter(logging.Formatter):
    """What is passed as `extra` becomes fields."""

    def __init__(self, as_json: bool) -> None:
        super().__init__()
        self._as_json = as_json

    def format(self, record: logging.LogRecord) -> str:
        time = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        message = redact(record.getMessage())
        fields = {
            name: value if isinstance(value, int | float) else redact(str(value))
            for name, value in vars(record).items()
            if name not in _STANDARD
        }
        trace = redact(self.formatException(record.exc_info)) if record.exc_info else ""
        if self._as_json:
            line = {"time": time, "level": record.levelname.lower(), "message": message, **fields}
            return json.dumps(line | ({"traceback": trace} if trace else {}))
        words = [time, record.levelname, message, *(f"{name}={value!r}" for name, value in fields.items())]
        return "\n    ".join(map(printable, [" ".join(words), *trace.splitlines()]))
