"""Stages for tests, some of which break the contract."""

import os
import random

import numpy as np
import pyarrow as pa

from riffle import DataError
from riffle_server.stages import RowFilter, RowMap, SampleTransform


class Scale(SampleTransform):
    """Replaces an array of any shape by floats, and refuses one that holds `bad`."""

    option_names = ("column", "by", "bad", "bug")

    def reads(self):
        return [self.options.get("column", "x")]

    def makes(self, schema):
        def of_floats(kind):
            return pa.list_(of_floats(kind.value_type), kind.list_size) if kind.num_fields else pa.float32()

        if schema.types[0] == pa.string():
            raise ValueError("it needs numbers")
        return pa.schema({schema.names[0]: of_floats(schema.types[0])})

    def apply(self, rows, seeds, evaluation):
        assert not pa.types.is_floating(rows.schema.types[0])
        values = np.array(rows.column(0).to_pylist(), np.float32)
        if (values == self.options.get("bad")).any():
            raise DataError("it is unlucky")
        if (values == self.options.get("bug")).any():
            raise KeyError("oops")
        return {rows.schema.names[0]: values * self.options.get("by", 1)}


class Length(RowMap):
    option_names = ("of",)

    def reads(self):
        return [self.options["of"]]

    def makes(self, schema):
        return pa.schema({"length": pa.int32(), "process": pa.int64()})

    def apply(self, rows):
        return {"length": [len(text) for text in rows.column(0).to_pylist()], "process": [os.getpid()] * len(rows)}


class Faulty(RowMap):
    option_names = ("fault",)
    calls = 0

    def reads(self):
        return ["text"]

    def makes(self, schema):
        return pa.schema({"n": pa.int64()})

    def apply(self, rows):
        texts, self.calls = rows["text"].to_pylist(), self.calls + 1
        return {
            None: {"n": [1] * len(texts)},
            "chance": {"n": [random.getrandbits(60) for _ in texts]},
            "state": {"n": [self.calls] * len(texts)},
            "batch": {"n": [len(texts)] * len(texts)},
            "order": {"n": np.arange(len(texts))},
            "process": {"n": [os.getpid()] * len(texts)},
            "short": {"n": [1] * (len(texts) - 1)},
            "fraction": {"n": [1.5] * len(texts)},
            "text": {"n": texts},
            "name": {"m": [1] * len(texts)},
        }[self.options.get("fault")]


class OneGenerator(SampleTransform):
    def reads(self):
        return []

    def makes(self, schema):
        return pa.schema({"n": pa.int64()})

    def apply(self, rows, seeds, evaluation):
        return {
            "n": np.ones(len(rows), int) if evaluation else np.random.default_rng(seeds).integers(99, size=len(rows))
        }


class Undecided(RowFilter):
    def reads(self):
        return ["text"]

    def keep(self, rows):
        return [None] * len(rows)
