"""Release 1.0, taken from this repository's history and run in processes of its own."""

import json
import os
import subprocess
import sys
from pathlib import Path

COMMIT = "35f3e88"
ROOT = Path(__file__).resolve().parents[2]

_READ = """
import json, sys
from itertools import islice
import numpy as np
import riffle

recipe, steps, arguments = json.loads(sys.argv[1])
with riffle.Stream(recipe, **arguments) as stream:
    batches = [
        {"checkpoint": batch.checkpoint, "columns": {name: batch[name] for name in batch}}
        for batch in islice(stream, steps)
    ]
print(json.dumps(batches, default=lambda value: value.tolist() if isinstance(value, np.ndarray) else str(value)))
"""


class Release:
    def __init__(self, folder):
        """Raises LookupError in a copy of the project that lacks the commit."""
        found = subprocess.run(["git", "archive", COMMIT, "client", "server"], cwd=ROOT, capture_output=True)
        if found.returncode:
            raise LookupError(f"commit {COMMIT} is not in this clone's history")
        subprocess.run(["tar", "-x", "-C", folder], input=found.stdout, check=True)
        self.folder = folder
        # Also for `serve(..., env=release.env)`.
        self.env = {"PYTHONPATH": f"{folder}/client{os.pathsep}{folder}/server"}

    def python(self, code, *arguments):
        """What `code` prints."""
        code = f"import riffle; assert riffle.__file__.startswith({str(self.folder)!r})\n{code}"
        command = [sys.executable, "-P", "-c", code, *map(str, arguments)]
        result = subprocess.run(command, env=os.environ | self.env, capture_output=True, text=True, timeout=200)
        assert result.returncode == 0, result.stderr
        return result.stdout

    def read(self, recipe, steps=None, **arguments):
        """The `columns`, as JSON values, and the `checkpoint` of each batch of `Stream(recipe, **arguments)`."""
        return json.loads(self.python(_READ, json.dumps([recipe, steps, arguments], default=os.fspath)))
