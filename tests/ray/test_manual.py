import re

from tests.deploy.isolation import ROOT


def test_the_python_in_the_manual_comes_from_the_example():
    excerpts = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / "ray.md").read_text(), re.DOTALL)
    example = (ROOT / "examples" / "ray_train.py").read_text()
    assert excerpts
    assert [excerpt for excerpt in excerpts if excerpt not in example] == []
