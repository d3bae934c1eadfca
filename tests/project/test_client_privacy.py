import ast
from pathlib import Path

import riffle

CLIENT = Path(riffle.__file__).parent
STREAM = CLIENT / "_stream" / "stream.py"


def private_attributes(path, of_self):
    for node in ast.walk(ast.parse(path.read_text())):
        is_private = isinstance(node, ast.Attribute) and node.attr.startswith("_") and not node.attr.endswith("__")
        if is_private and (ast.unparse(node.value) == "self") == of_self:
            yield node.attr


def test_no_other_module_touches_a_private_name_of_stream():
    private = set(private_attributes(STREAM, of_self=True))
    assert {"_cursor", "_connection"} <= private
    others = set(CLIENT.rglob("*.py")) - {STREAM}
    assert [(path, name) for path in others for name in private_attributes(path, False) if name in private] == []
