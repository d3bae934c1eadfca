"""These tests need a stack each, and the stacks' pins clash with those of the other tests.

So they are collected only where they are named. tests/project/test_packaging.py runs each in an environment of its own.
"""

import pytest

from tests.stacks.corpus import write_corpus

collect_ignore_glob = ["test_*.py"]


@pytest.fixture(autouse=True)
def _in_a_folder_with_the_corpus(tmp_path, monkeypatch, private_server):
    monkeypatch.chdir(tmp_path)
    write_corpus(tmp_path)
