"""Runs `riffle` commands in the test's own process, which spares the time that Python takes to start."""

import contextlib
import io
import json

from riffle_server.cli.main import riffle


def run_here(*arguments):
    """What the command writes to standard output and to standard error. Its errors are raised."""
    out, err = (io.TextIOWrapper(io.BytesIO(), "utf-8", write_through=True) for _ in range(2))
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        riffle.main(list(map(str, arguments)), standalone_mode=False)
    return out.buffer.getvalue().decode(), err.buffer.getvalue().decode()


def json_lines(*arguments):
    def refuse(constant):
        raise AssertionError(f"{constant} is not JSON")

    return [json.loads(line, parse_constant=refuse) for line in run_here(*arguments)[0].splitlines()]


def write_rows(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def numbered_source(folder, name, rows, **settings):
    """A source of one shard whose rows are {"id": "NAME-0"}, {"id": "NAME-1"} and so on."""
    path = write_rows(folder / f"{name}.jsonl", ({"id": f"{name}-{number}"} for number in range(rows)))
    return {"name": name, "path": str(path), **settings}
