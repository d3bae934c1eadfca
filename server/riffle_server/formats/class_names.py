"""What a file says that the numbers in a column of labels stand for, so that shards can be compared."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Iterator, Mapping
from typing import Any

import pyarrow as pa

CLASSES = "classes"  # in a scan's details: by column, what `describe_classes` gives
_MOST_SHOWN = 5


def describe_classes(names: Mapping[int, Any]) -> list[str]:
    """The first classes as text, and a digest of all, since there may be thousands."""
    numbered = [f"{number}: {name}" for number, name in sorted(names.items())]
    shown = ", ".join(numbered[:_MOST_SHOWN])[:200] + ", ..." * (len(names) > _MOST_SHOWN)
    return [shown, hashlib.sha256(json.dumps(numbered).encode()).hexdigest()[:16]]


def hugging_face_classes(schema: pa.Schema) -> dict[str, list[str]]:
    """Those of the ClassLabel features that `datasets` stores with a table."""
    try:
        features = json.loads((schema.metadata or {})[b"huggingface"])["info"]["features"]
        found = {column: list(_label_names(feature)) for column, feature in features.items()}
    except (KeyError, TypeError, ValueError, AttributeError, RecursionError):  # the rows do not depend on it
        return {}
    return {column: describe_classes(dict(enumerate(names))) for column, names in found.items() if names}


def _label_names(feature: Any) -> Iterator[Any]:
    if isinstance(feature, dict) and feature.get("_type") == "ClassLabel":
        yield from feature.get("names") or ()
    elif isinstance(feature, dict | list):
        for inner in feature.values() if isinstance(feature, dict) else feature:
            yield from _label_names(inner)
