"""Installs the package as a user would, into clean environments outside the checkout, and runs the README's example."""

import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import soundfile
from packaging.requirements import Requirement
from support import f32, single_op
from support.needs import require, require_programs
from support.processes import run_python

import nnkiln

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib  # which pytest requires there

ROOT = Path(__file__).parents[2]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
REQUIREMENTS = {requirement.name: requirement for requirement in map(Requirement, PROJECT["dependencies"])}
EXAMPLE = ["run", "digits_int8.tflite", "digit.png", "--labels", "labels.txt"]


def call(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout + done.stderr


class Environment:
    def __init__(self, folder, python=sys.executable, *options):
        call(python, "-m", "venv", "--without-pip", *options, folder / "environment")
        self.bin, self.examples = folder / "environment/bin", shutil.copytree(ROOT / "examples", folder / "examples")

    def pip(self, *arguments):
        return call(sys.executable, "-m", "pip", "--python", self.bin / "python", *arguments)

    def run(self, program, *arguments):
        """With no compiler, nor any other program, on the path."""
        variables = {"PATH": str(self.bin), "NNKILN_CACHE_DIR": str(self.bin.parent / "cache")}
        return call(self.bin / program, *arguments, cwd=self.examples, env=variables)


@pytest.fixture
def source(tmp_path):
    """A copy of what a build reads, so that no build writes into the checkout."""
    folder = tmp_path / "source"
    shutil.copytree(ROOT / "src", folder / "src", ignore=shutil.ignore_patterns("__pycache__", "*.egg-info"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, folder)
    return folder


@pytest.fixture
def answer():
    """The example's best class, as the checkout gives it."""
    printed = call(sys.executable, "-m", "nnkiln", *EXAMPLE, "--json", cwd=ROOT / "examples")
    assert '"label"' in printed
    return printed[printed.index('"label"') :].split(",")[0]


@pytest.mark.slow
def test_a_wheel_holds_the_whole_package_and_runs_with_or_without_llvmlite(source, answer, tmp_path):
    call(sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", tmp_path, source)
    (wheel,) = tmp_path.glob("*.whl")
    environment = Environment(tmp_path)
    environment.pip("install", "--no-compile", "--only-binary", ":all:", wheel)
    (installed,) = environment.bin.parent.glob("lib/*/site-packages/nnkiln")
    ours, theirs = ({path.relative_to(top) for path in top.rglob("*")} for top in (source / "src/nnkiln", installed))
    assert ours == theirs

    printed = environment.run("nnkiln", *EXAMPLE, "--json")
    assert answer in printed and "fell back" not in printed
    soundfile.write(tmp_path / "a.wav", np.zeros(32), 8000)
    nnkiln.save(single_op("NEG", [f32(64)], f32()), tmp_path / "sound.tflite")
    assert "resampled" in environment.run(
        "nnkiln", "run", tmp_path / "sound.tflite", tmp_path / "a.wav", "--rate=16000"
    )
    environment.pip("uninstall", "--yes", "llvmlite")
    printed = environment.run("nnkiln", *EXAMPLE, "--json")
    assert answer in printed and "reference" in printed and "llvmlite" in printed and "no C compiler" in printed


@pytest.mark.slow
def test_debians_numpy_stays_and_the_demo_runs(source, answer, tmp_path):
    """As on Raspberry Pi OS, whose camera library is built for that NumPy."""
    require(Path("/usr/lib/python3/dist-packages/numpy").is_dir(), "this needs `apt-get install python3-numpy`")
    environment = Environment(tmp_path, "/usr/bin/python3", "--system-site-packages")
    environment.pip("install", "--no-compile", source)
    assert environment.run("python", "-c", "import numpy; print(numpy.__file__)").startswith("/usr/lib/python3/")
    printed = environment.run("nnkiln", *EXAMPLE, "--json")
    assert answer in printed and "fell back" not in printed


@pytest.mark.slow
def test_without_llvmlite_each_command_works_or_says_why_not(tmp_path):
    script = """
        import contextlib, io, os, sys

        sys.modules["llvmlite"] = None
        from nnkiln.cli import main

        examples, folder, *commands = sys.argv[1:]
        os.chdir(folder)
        for command, *options in (command.split() for command in commands):
            with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()) as said:
                try:
                    main([command, f"{examples}/digits_int8.tflite", *(word.format(examples) for word in options)])
                except SystemExit as end:
                    print(end.code, "llvmlite" in said.getvalue(), file=sys.__stdout__)
    """
    outcomes = {
        "batch {}/digit.png -o out.csv --workers 1": "0 True",
        "bench --seconds 0 --rounds 1": "0 True",
        "profile --runs 1 --html page.html": "0 True",
        "export -t c -o firmware": "0 False",
        "export -t cortex-m4 -o firmware": "1 True",
    }
    assert run_python(script, ROOT / "examples", tmp_path, *outcomes).splitlines() == list(outcomes.values())


@pytest.mark.slow
def test_a_git_url_installs_and_runs(source, answer, tmp_path):
    require_programs("git")
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false"]
    for command in (["init"], ["add", "."], [*identity, "commit", "--message", "Test"]):
        call("git", *command, cwd=source)
    environment = Environment(tmp_path)
    environment.pip("install", "--no-compile", f"git+{source.as_uri()}")
    assert answer in environment.run("nnkiln", *EXAMPLE, "--json")


@pytest.mark.parametrize(
    ("system", "machine", "python", "has_wheel"),
    [
        ("linux", "x86_64", "3.11", True),
        ("linux", "aarch64", "3.14", True),
        ("darwin", "arm64", "3.12", True),
        ("win32", "AMD64", "3.11", True),
        ("win32", "ARM64", "3.11", False),
        ("darwin", "x86_64", "3.12", False),
        ("linux", "armv7l", "3.11", False),
        ("linux", "riscv64", "3.13", False),
        ("linux", "x86_64", "3.16", False),
    ],
)
def test_llvmlite_is_required_only_where_it_has_a_wheel(system, machine, python, has_wheel):
    environment = {"sys_platform": system, "platform_machine": machine, "python_version": python}
    assert REQUIREMENTS["llvmlite"].marker.evaluate(environment) == has_wheel
