"""The steps between a file's rows and a batch, one to a file. The names below are what a plug-in needs."""

from riffle_server.stages.plugins.base import RowFilter, RowMap, SampleTransform

__all__ = ["RowFilter", "RowMap", "SampleTransform"]
