"""Installs Riffle into new environments as users do, and runs it outside the checkout."""

import os
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
EXTRAS = {name: needs for name, needs in PROJECT["optional-dependencies"].items() if name not in ("test", "dev")}
STACKS = ["torchtitan", "megatron", "jax"]  # their pins clash with those of other extras
NEED_TORCH = [name for name, needs in EXTRAS.items() if name == "torch" or "riffle-data[torch]" in needs]
CORE_TESTS = ["tests/client", "tests/server", "tests/cases", "tests/promises", "tests/golden"]
pytestmark = pytest.mark.timeout(3600)


class Environment:
    def __init__(self, folder):
        self.folder = folder
        subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder / "environment"], check=True)

    def run(self, program, *arguments, cwd=None):
        path = program if program == sys.executable else self.folder / "environment" / "bin" / program
        # Importing the commands here has set the allocator for this process's Arrow, which may be a newer one.
        env = {name: value for name, value in os.environ.items() if name not in ("PYTHONPATH", "JE_ARROW_MALLOC_CONF")}
        command = list(map(str, [path, *arguments]))
        result = subprocess.run(command, cwd=cwd or self.folder, env=env, capture_output=True, text=True)
        assert result.returncode == 0, result.stdout[-6000:] + result.stderr[-3000:]
        return result.stdout

    def install(self, *packages):
        self.run(sys.executable, "-m", "pip", "--python", "environment", "install", "--no-compile", *packages)

    def run_jobs(self, *extras):
        self.run("python", "-P", ROOT / "tests" / "project" / "installed_jobs.py", ROOT / "README.md", *extras)

    def run_tests(self, *paths):
        assert " passed" in self.run("pytest", "-q", "-n", "3", "-p", "no:cacheprovider", *paths, cwd=ROOT)


@pytest.fixture
def environment(tmp_path):
    yield Environment(tmp_path)
    shutil.rmtree(tmp_path / "environment")


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    subprocess.run([sys.executable, "-m", "pip", "wheel", "-q", "--no-deps", "--wheel-dir", folder, ROOT], check=True)
    [path] = folder.glob("*.whl")
    return path


def lowest(extras):
    needs = [*PROJECT["dependencies"], *(each for name in extras for each in EXTRAS[name])]
    return [each.replace(">=", "==").replace("~=", "==") for each in needs if not each.startswith("riffle-data")]


def lowest_of_extras(extras):
    return set(lowest(extras)) - set(lowest([]))


def test_the_wheel_runs_real_jobs_with_the_newest_versions(environment, wheel):
    """The tests' own environment cannot show this, since Transformers holds `tokenizers` back."""
    environment.install(f"{wheel}[tokenize,hdf5]")
    environment.run_jobs("tokenize", "hdf5")


@pytest.mark.slow
@pytest.mark.parametrize("extra", EXTRAS)
def test_each_extra_works_alone(environment, wheel, extra):
    if extra in NEED_TORCH:
        environment.install("torch==2.13.0")  # first, as in the Makefile
    environment.install(f"{wheel}[{extra}]")
    environment.run_jobs(extra)


@pytest.mark.slow
def test_tokens_are_the_same_under_the_newest_tokenizers(environment, wheel):
    environment.install(f"{wheel}[tokenize,test]")
    environment.run_tests("tests/server/stages", "tests/golden/test_chat.py")


@pytest.mark.slow
def test_an_install_beside_numpy_1_resolves_to_a_working_set(environment, wheel):
    environment.install("numpy==1.26.4")
    environment.install(wheel)
    environment.run_jobs()


@pytest.mark.slow
def test_a_copy_installed_from_git_runs_the_demo(environment):
    environment.install(f"git+file://{ROOT}")
    assert "lost" in environment.run("riffle", "demo")


@pytest.mark.slow
def test_the_core_passes_its_tests_at_the_lowest_declared_versions(environment, wheel):
    extras = [name for name in EXTRAS if name not in (*NEED_TORCH, *STACKS, "ray")]
    environment.install(f"{wheel}[test]", *lowest(extras))
    environment.run_jobs(*extras)
    environment.run_tests(*CORE_TESTS)


@pytest.mark.slow
def test_the_adapters_pass_their_tests_at_the_lowest_declared_versions(environment, wheel):
    extras = [name for name in (*NEED_TORCH, "ray") if name not in STACKS]
    environment.install(f"{wheel}[test]", "torchdata", *lowest_of_extras(extras))
    environment.run_jobs(*extras)
    environment.run_tests("tests/frameworks")


@pytest.mark.slow
@pytest.mark.parametrize("stack", STACKS)
def test_the_adapter_of_a_stack_passes_its_tests_at_the_lowest_declared_version(environment, wheel, stack):
    environment.install("torch==2.13.0" if stack in NEED_TORCH else "orbax-checkpoint==0.12.13")
    beside = ["tokenizers<1"] if stack == "torchtitan" else []  # torchtitan's own tokenizer fails under a later one
    environment.install(f"{wheel}[{stack},test]", *lowest_of_extras([stack]), *beside)
    tests = f"tests/stacks/test_{stack}.py"
    assert " passed" in environment.run("pytest", "-q", "-p", "no:cacheprovider", tests, cwd=ROOT)
