"""A stand-in for a training program, to try a deployment with. Its "model" is a digest of every sample it has seen.

The server, the certificates and the rank come from the environment. However often it is killed and started again, it
ends with the same digest.
"""

import argparse
import hashlib
import json
import os
import time
from pathlib import Path

import riffle


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recipe")
    parser.add_argument("folder", type=Path, help="for checkpoints; it must outlive the machine")
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--step-seconds", type=float, default=0.1)
    options = parser.parse_args()

    # Real ranks keep in step, so one file would do for all of them. These do not wait for each other.
    file = options.folder / f"rank-{os.environ.get('RANK', '0')}.json"
    saved = json.loads(file.read_text()) if file.exists() else {"model": "", "data": None}
    model = saved["model"]
    with riffle.Stream(options.recipe, batch_size=8, resume=saved["data"]) as stream:
        print(f"starting at step {stream.step}", flush=True)
        while stream.step < options.steps:
            for batch in stream:
                model = hashlib.sha256(f"{model}{batch.arrow.to_pylist()}".encode()).hexdigest()
                time.sleep(options.step_seconds)
                if stream.step % 20 == 0:
                    save(file, {"model": model, "data": batch.checkpoint})
                if stream.step == options.steps:
                    break
        print(f"finished at step {stream.step} with model {model}", flush=True)


def save(file, state):
    """The model and its place in the data change together or not at all."""
    file.parent.mkdir(parents=True, exist_ok=True)
    draft = file.with_suffix(".draft")
    draft.write_text(json.dumps(state))
    draft.replace(file)


if __name__ == "__main__":
    main()
