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
