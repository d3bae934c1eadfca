"""The messages that docs/troubleshooting.md quotes are ones that Riffle gives."""

import ast
import re
from pathlib import Path

ROOT = Path(__file__).parents[2]


def test_each_quoted_message_is_in_the_source():
    files = [path for top in ("client", "server") for path in (ROOT / top).rglob("*.py")]
    nodes = (node for path in files for node in ast.walk(ast.parse(path.read_text())))
    texts = "\n".join(node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str))
    quoted = re.findall(r'^\| "(.+?)" \|', (ROOT / "docs" / "troubleshooting.md").read_text(), re.MULTILINE)

    assert len(quoted) > 10
    assert [message for message in quoted if message not in texts] == []
