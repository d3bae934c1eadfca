"""How a row set spells the names and paths of shards."""

from riffle_server.storage.secrets import redact


def written_name(name: str) -> str:
    """As a file or a message can hold it, even if it is not UTF-8."""
    return name.encode("utf-8", "backslashreplace").decode()


def written_path(path: str) -> str:
    return written_name(redact(path) if "://" in path else path)
