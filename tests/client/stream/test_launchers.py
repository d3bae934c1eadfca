"""What a stream says under the variables that launchers set."""

import os
import re

import pytest

import riffle
from tests.support.commands import write_rows

SBATCH = {"SLURM_PROCID": "0", "SLURM_NTASKS": "4"}
SRUN = SBATCH | {"SLURM_STEP_ID": "0", "SLURM_STEP_NUM_TASKS": "4"}
ONE_TASK = SRUN | {"SLURM_STEP_NUM_TASKS": "1"}


@pytest.fixture
def launch(tmp_path, private_server, monkeypatch):
    data = write_rows(tmp_path / "rows.jsonl", [{"n": n} for n in range(8)])
    for name in [name for name in os.environ if name.startswith(("SLURM_", "OMPI_", "PMI_"))]:
        monkeypatch.delenv(name)

    def launch(variables, **options):
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        with riffle.Stream(data, 1, **options) as stream:
            return [int(batch.position[0]) for batch in stream]

    return launch


@pytest.mark.parametrize(
    ("variables", "rank"),
    [
        (SRUN, 0),
        (SRUN | {"SLURM_PROCID": "2"}, 2),
        (SBATCH | {"SLURM_PROCID": "3"}, 3),
        (ONE_TASK | {"OMPI_COMM_WORLD_RANK": "1", "OMPI_COMM_WORLD_SIZE": "4"}, 1),
        ({"PMI_RANK": "3", "PMI_SIZE": "4"}, 3),
    ],
)
def test_a_task_among_several_reads_everything_and_is_told_the_arguments_to_add(launch, caplog, variables, rank):
    assert launch(variables) == list(range(8))
    [warning] = caplog.messages
    assert "started 4 tasks" in warning
    advice = re.findall(r'(rank|world_size)=int\(os\.environ\["(\w+)"\]\)', warning)
    assert launch(variables, **{argument: int(variables[name]) for argument, name in advice}) == [rank, rank + 4]
    assert launch(variables, rank=0, world_size=1) == list(range(8))
    assert caplog.messages == [warning]


@pytest.mark.parametrize(
    "variables", [SBATCH, ONE_TASK, SRUN | {"RANK": "0", "WORLD_SIZE": "1"}, {"PMI_RANK": "0", "PMI_SIZE": "1"}]
)
def test_a_process_that_is_alone_or_has_its_rank_gets_no_warning(launch, caplog, variables):
    assert launch(variables) == list(range(8))
    assert caplog.messages == []
