"""`seen` names rows that sit out each source's first pass. It changes the order, so run/seen.py does its work."""

from riffle_server.stages.editing.options import NamesRows


class SeenStage(NamesRows):
    key = "seen"
