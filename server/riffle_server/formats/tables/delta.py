"""The name and options of Delta tables. Listing follows the log, and gives their files the format `parquet`."""

from __future__ import annotations

from riffle_server.formats.tables.parquet import Parquet


class Delta(Parquet):
    name = "delta"
    option_names = (*Parquet.option_names, "version")
