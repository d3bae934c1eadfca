"""One rank of the demo's job. It reports each batch as a line of JSON, and waits for a line before it takes the next.

Its one argument is the stream's arguments as JSON. It ends when its input does, so it never outlives the demo.
"""

import hashlib
import json
import logging
import sys

import riffle
from riffle_server.cli.plain import plain_rows


def main() -> None:
    logging.getLogger("riffle").setLevel(logging.ERROR)  # the demo has shown the notes once already
    arguments = json.loads(sys.argv[1])
    try:
        with riffle.Stream(server=riffle.Server(arguments.pop("server")), **arguments) as stream:
            while True:
                for batch in stream:
                    print(json.dumps({"samples": _samples(batch), "checkpoint": batch.checkpoint}), flush=True)
                    if not sys.stdin.readline():
                        return
    except riffle.RiffleError as error:
        print(json.dumps({"error": type(error).__name__, "message": str(error)}), flush=True)


def _samples(batch: riffle.Batch) -> list[tuple[str, str]]:
    """Each sample's source, and a digest of all its values."""
    rows = zip(batch.source, plain_rows(batch.arrow), batch.valid, strict=True)
    return [(source, hashlib.sha256(ascii(row).encode()).hexdigest()[:16]) for source, row, valid in rows if valid]


if __name__ == "__main__":
    main()
