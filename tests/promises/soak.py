"""Injects faults into real servers and jobs, and checks what the jobs received. docs/testing.md explains it."""

import argparse
import os
import random
import shutil
import sys
import tempfile
import time
import traceback
from collections import Counter
from pathlib import Path

from tests.promises.checkers import BrokenPromise
from tests.promises.faults import sandbox
from tests.promises.faults.harness import Harness
from tests.promises.faults.kinds import KINDS
from tests.promises.faults.schedule import make_schedule

MODULE = "tests.promises.soak"


def parse_arguments():
    parser = argparse.ArgumentParser(prog=f"python -m {MODULE}", description=__doc__)
    parser.add_argument("--seed", type=int, default=random.randrange(1 << 32), help="default: a new one")
    parser.add_argument("--faults", type=int, default=1000, help="how many; each kind comes at least once")
    parser.add_argument("--kinds", nargs="+", choices=KINDS, default=list(KINDS), metavar="KIND", help=" ".join(KINDS))
    return parser.parse_args()


def say(text):
    print(f"{time.strftime('%H:%M:%S')} {text}\n", end="", flush=True)


def main():
    arguments = parse_arguments()
    kinds = [kind for kind in KINDS if kind in arguments.kinds]
    if obstacle := sandbox.enter(MODULE):
        skipped = [kind for kind in kinds if KINDS[kind].needs_sandbox]
        kinds = [kind for kind in kinds if kind not in skipped]
        say(f"Skipping {', '.join(skipped) or 'nothing'}, because {obstacle}.")
    if not kinds:
        return 1
    replay = f"python -m {MODULE} --seed {arguments.seed} --faults {arguments.faults}"
    replay += f" --kinds {' '.join(kinds)}" if kinds != list(KINDS) else ""

    for name in [name for name in os.environ if name.startswith(("RIFFLE_", "AWS_"))]:
        del os.environ[name]
    os.environ.update(AWS_EC2_METADATA_DISABLED="true", OPENBLAS_NUM_THREADS="1")
    home = Path(tempfile.mkdtemp(prefix="riffle-soak-"))
    say(f"Seed {arguments.seed}, in {home}")
    harness = Harness(arguments.seed, make_schedule(arguments.seed, arguments.faults, kinds), home, say)
    try:
        harness.run()
    except Exception as failure:
        say(str(failure) if isinstance(failure, BrokenPromise) else traceback.format_exc())
        say(f"FAILED with seed {arguments.seed}, after {len(harness.landed)} faults. Histories and logs are in {home}")
        say(f"To replay it: {replay}")
        return 1
    shutil.rmtree(home)
    for name, count in [*sorted(Counter(harness.landed).items()), *harness.totals.items()]:
        print(f"{count:>9,} {name}")
    say(f"PASSED with seed {arguments.seed}: {len(harness.landed):,} faults, and every promise kept.")
    return 0


if __name__ == "__main__":
    sys.exit(main())
