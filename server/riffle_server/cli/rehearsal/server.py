"""The `riffle` command, but it ends when its input does, so that the demo's server never outlives the demo."""

import os
import threading

from riffle_server.cli.main import main


def _end_with_input() -> None:
    os.read(0, 1)
    os._exit(0)


if __name__ == "__main__":
    threading.Thread(target=_end_with_input, daemon=True).start()
    main()
