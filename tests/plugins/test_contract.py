import os
import re
import subprocess
import sys

import pyarrow as pa
import pytest

from riffle_server.stages.contract import check_stage
from tests.plugins.stages import Faulty, Length, OneGenerator, Scale, Undecided

ROWS = [{"text": "a"}, {"text": "b"}, {"text": "c"}]


def test_the_installed_example_keeps_the_contract_as_the_manual_shows(with_plugins, pytestconfig, tmp_path):
    example = pytestconfig.rootpath / "examples" / "stage_plugin"
    page = (pytestconfig.rootpath / "docs" / "stage-plugins.md").read_text()
    classes, entry_points, check = re.findall(r"```(?:python|toml)\n(.*?)```", page, re.DOTALL)
    assert classes == (example / "riffle_extras.py").read_text()
    assert entry_points in (example / "pyproject.toml").read_text()
    subprocess.run([sys.executable, "-c", check], cwd=tmp_path, env=os.environ | with_plugins, check=True)


def test_sound_stages_pass():
    check_stage(Faulty(), ROWS, [{"n": 1}] * 3)
    table = pa.table({"x": pa.array([[1, 2], [3, 4]], pa.list_(pa.uint8(), 2))})
    check_stage(Scale({"by": 0.5}), table, [{"x": [0.5, 1]}, {"x": [1.5, 2]}])
    with pytest.raises(AssertionError, match=r"row 2 gives {'n': 1} instead of {'n': 2}"):
        check_stage(Faulty(), ROWS, [{"n": 1}, {"n": 1}, {"n": 2}])


@pytest.mark.parametrize(
    ("stage", "rule"),
    [
        (Faulty({"fault": "chance"}), "a second call must give the same"),
        (Faulty({"fault": "state"}), "a second call must give the same"),
        (Faulty({"fault": "batch"}), "whichever rows come with it"),
        (Faulty({"fault": "order"}), "in whichever order"),
        (Faulty({"fault": "process"}), "another process must give the same"),
        (Faulty({"fault": "short"}), "must have a value for each row, and has 2 for 3"),
        (Faulty({"fault": "fraction"}), "must be of type int64"),
        (Faulty({"fault": "text"}), "must be of type int64"),
        (Faulty({"fault": "name"}), "must give the columns of `makes`"),
        (Faulty({"other": 1}), "must be in `option_names`"),
        (Faulty({"fault": {1}}), "must be JSON values"),
        (Length({"of": "title"}), "which the rows lack"),
        (OneGenerator(), "whichever rows come with it"),
        (Undecided(), "gave a null"),
    ],
)
def test_each_broken_rule_is_stated(stage, rule):
    with pytest.raises(AssertionError, match=rule):
        check_stage(stage, ROWS, [{"n": 1}] * 3)
