import subprocess
import sys

import numpy as np

from riffle_server.native import address_of, copy_ranges
from riffle_server.order.ranges import spread


def test_ranges_are_copied_in_any_order_and_may_overlap_or_be_empty():
    generator = np.random.default_rng(0)
    memory = generator.integers(0, 256, 1000, np.uint8)
    for count in (0, 1, 2, 50):
        starts, lengths = generator.integers(0, 900, count), generator.integers(0, 100, count) // 7 * 7
        expected = [at for start, length in zip(starts, lengths, strict=True) for at in range(start, start + length)]

        assert spread(starts, lengths).tolist() == expected
        assert copy_ranges(address_of(memory) + starts, lengths).to_pybytes() == memory[expected].tobytes()
        assert copy_ranges(address_of(memory) + starts, 1).to_pybytes() == memory[starts].tobytes()


_FREES_MEMORY = """
import os, time
import riffle_server.cli
import numpy as np, pyarrow as pa
from riffle_server import native

native._RELEASE_SECONDS = 0.1
native.tune_allocators()
before = native.private_memory(os.getpid())
buffers = [pa.allocate_buffer(1 << 20) for _ in range(200)]
for buffer in buffers:
    np.frombuffer(buffer, np.uint8)[:] = 1
assert native.private_memory(os.getpid()) > before + (150 << 20)
del buffers, buffer
while native.private_memory(os.getpid()) > before + (50 << 20):
    time.sleep(0.05)
"""


def test_a_server_that_has_nothing_to_do_gives_back_the_memory_that_it_freed():
    subprocess.run([sys.executable, "-c", _FREES_MEMORY], check=True, timeout=30)
