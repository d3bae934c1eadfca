"""Adds the entries that the golden files lack: `python -m tests.golden.write`.

It never replaces one. An entry that no longer matches means that users' runs would change.
"""

import json
import tempfile
from pathlib import Path

from tests.golden import cases


def main():
    with tempfile.TemporaryDirectory() as folder:
        cases.write_data(Path(folder))
        for file, names, compute in (
            ("orders.json", cases.CASES, cases.order_of),
            ("checkpoints.json", cases.CHECKPOINTED, cases.checkpoint_of),
        ):
            path = Path(__file__).with_name(file)
            entries = json.loads(path.read_text()) if path.exists() else {}
            entries |= {name: compute(Path(folder), name) for name in names if name not in entries}
            path.write_text(json.dumps(entries, indent=2) + "\n")


if __name__ == "__main__":
    main()
