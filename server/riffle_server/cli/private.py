"""Starts the private server, as `python -m riffle_server.cli.private DESCRIPTOR STEM`. Only the client runs this."""

import os
import sys


def main() -> None:
    if os.fork():  # the client waits for this process, and so leaves no zombie
        os._exit(0)

    import asyncio
    import logging
    import socket
    from pathlib import Path

    from riffle_server.service.monitoring.logs import set_up_logs
    from riffle_server.service.private import serve_privately
    from riffle_server.service.process import tune_process

    set_up_logs()
    logging.getLogger("riffle_server").setLevel(logging.WARNING)  # an empty log is removed at the end
    tune_process()
    asyncio.run(serve_privately(socket.socket(fileno=int(sys.argv[1])), Path(sys.argv[2])))
    os._exit(0)  # threads may still be waiting for storage


if __name__ == "__main__":
    main()
