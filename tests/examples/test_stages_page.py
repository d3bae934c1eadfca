import os
import re
import shutil
import subprocess
import sys
import tempfile

from tests.cases.streams import write, write_jsonl

JOB = """
import pathlib, riffle

with riffle.Stream("mix.yaml", 10) as stream:
    print(sorted(len(text) for batch in stream for text in batch["text"]))
    checkpoint = stream.checkpoint()
recipe = pathlib.Path("mix.yaml")
recipe.write_text(recipe.read_text().replace("20", "19"))
try:
    riffle.Stream("mix.yaml", 10, resume=checkpoint)
except riffle.CheckpointError:
    print("refused")
"""


def test_the_pages_file_and_line_are_enough_to_add_a_stage(tmp_path, pytestconfig):
    root = pytestconfig.rootpath
    page = (root / "docs" / "stages.md").read_text(encoding="utf-8")
    stage, line, recipe = re.findall(r"```(?:python|text|yaml)\n(.*?)```", page, re.DOTALL)
    server = shutil.copytree(root / "server" / "riffle_server", tmp_path / "site" / "riffle_server")
    write(server / "stages" / "min_chars.py", stage)
    registry, where = server / "stages" / "registry.py", '"where:WhereStage",\n'
    registry.write_text(registry.read_text().replace(where, where + line))
    write(tmp_path / "mix.yaml", recipe)
    write_jsonl(tmp_path / "reviews.jsonl", [{"text": "é" * count or None} for count in range(23)])

    paths = os.pathsep.join([str(tmp_path / "site"), str(root / "client")])
    with tempfile.TemporaryDirectory(prefix="rf") as sockets:  # or it would find the tests' private server
        environment = {**os.environ, "PYTHONPATH": paths, "XDG_RUNTIME_DIR": sockets}
        printed = subprocess.check_output([sys.executable, "-c", JOB], cwd=tmp_path, env=environment, text=True)

    assert printed == "[20, 21, 22]\nrefused\n"
