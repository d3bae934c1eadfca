"""A decoder that crashes. It has a module of its own, since each new worker imports it."""

import ctypes

import numpy as np

from riffle_server.stages.media.options import ImageOptions


class Crashing(ImageOptions):
    def decode(self, data, seed):
        return ctypes.string_at(0) if data == b"crash" else np.full(self.shape, len(data), np.uint8)
