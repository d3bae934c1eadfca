"""Reads one source as a training loop does, and follows the advice of errors and warnings."""

import json
import logging
import re
from logging.handlers import BufferingHandler
from typing import NamedTuple

import yaml

import riffle


class Streamed(NamedTuple):
    rows: list
    warnings: list


def recipe_for(path, on_error="raise", **keys):
    """Writes a recipe beside `path`, with that as its one source."""
    recipe = path.with_name(f"{path.name}.yaml")
    source = {"name": "data", "path": path.name, **keys}
    recipe.write_text(json.dumps({"sources": [source], "shuffle": False, "on_error": on_error}))
    return recipe


def streamed(path, resume=None, **keys):
    """The rows up to the end of the epoch, and what the `riffle` logger warned of."""
    handler, logger = BufferingHandler(1000), logging.getLogger("riffle")
    logger.addHandler(handler)
    try:
        with riffle.Stream(recipe_for(path, **keys), batch_size=1, resume=resume) as stream:
            rows = [{name: _plain(batch[name][0]) for name in batch} for batch in stream]
    finally:
        logger.removeHandler(handler)
    return Streamed(rows, [record.getMessage() for record in handler.buffer if record.levelno >= logging.WARNING])


def advice(message, option):
    """The first `option: value` that an error or a warning offers, as a recipe would read it."""
    return yaml.safe_load(re.search(f"`({option}: .*?)`", str(message))[1])


def _plain(value):
    return value.tolist() if hasattr(value, "tolist") else value
