import torch.distributed as dist
import torch.distributed.checkpoint as dcp

import riffle
from riffle.torch import DataLoader
from tests.frameworks.processes import on_ranks
from tests.frameworks.rows import ids, unbroken


def test_a_state_saved_on_two_ranks_loads_on_four_and_on_one(rows, tmp_path):
    def parts():
        dist.init_process_group("gloo")
        size = 12 // dist.get_world_size()
        return {"stream": riffle.Stream(recipe, size), "loader": DataLoader(riffle.Stream(recipe, size), num_workers=1)}

    def save():
        state = parts()
        for part in state.values():
            ids(part, 5)
        dcp.save(state, checkpoint_id=tmp_path / "saved")

    def load():
        state = parts()
        dcp.load(state, checkpoint_id=tmp_path / "saved")
        size = 12 // dist.get_world_size()
        for part in state.values():
            assert ids(part, 1) == [sixth[dist.get_rank() * size :][:size]]

    recipe = rows(100, 100)
    sixth = unbroken(recipe, 12, 6)[5]
    assert [on_ranks(2, save), on_ranks(4, load), on_ranks(1, load)] == [0, 0, 0]
