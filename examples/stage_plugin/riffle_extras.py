"""A stage of each kind, for a column `text`."""

import random

import pyarrow as pa
import pyarrow.compute as pc

from riffle_server.stages import RowFilter, RowMap, SampleTransform


class MinWords(RowFilter):
    option_names = ("count",)

    def __init__(self, options=None):
        super().__init__(options)
        if not isinstance(self.options.get("count"), int):
            raise ValueError("`count` must be a whole number")

    def reads(self):
        return ["text"]

    def keep(self, rows):
        return [len((text or "").split()) >= self.options["count"] for text in rows["text"].to_pylist()]


class HideEmails(RowMap):
    def reads(self):
        return ["text"]

    def makes(self, schema):
        return schema

    def apply(self, rows):
        return {"text": pc.replace_substring_regex(rows["text"], r"\S+@\S+\.\w+", "<email>")}


class DropWords(SampleTransform):
    option_names = ("share",)

    def reads(self):
        return ["text"]

    def makes(self, schema):
        return pa.schema({"noisy": pa.string()})

    def apply(self, rows, seeds, evaluation):
        share, noisy = 0 if evaluation else self.options.get("share", 0.1), []
        for text, seed in zip(rows["text"].to_pylist(), seeds.tolist(), strict=True):
            draws = random.Random(seed)
            noisy.append(text and " ".join(word for word in text.split() if draws.random() >= share))
        return {"noisy": noisy}
