"""`riffle serve` for a Ray actor or the demo. It ends when standard input closes, so it never outlives its parent."""

import os
import signal
import sys
import threading

from riffle_server.cli.main import main


def _end_with_parent() -> None:
    os.read(0, 1)
    os.kill(os.getpid(), signal.SIGTERM)


if __name__ == "__main__":
    threading.Thread(target=_end_with_parent, daemon=True).start()
    sys.argv[:1] = ["riffle", "serve"]
    main()
