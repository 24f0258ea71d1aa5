"""Runs a sample of the tests at both ends of what pyproject.toml declares. Arguments replace pytest's default options.

One end is the oldest Python with the oldest release of each dependency, and the other the newest of all. A Python that
is not on the PATH comes from conda-forge, through micromamba.
"""

import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from packaging.requirements import Requirement

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib  # which pytest requires there

ROOT = Path(__file__).parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
PYTHONS = [line.split()[-1] for line in PROJECT["classifiers"] if " :: Python :: 3." in line]
NOT_INSTALLED = {
    "import-linter",
    "mypy",
    "pyopencl",
    "pytest-xdist",
    "ruff",
}  # OpenCL's builds would take most of the time
SAMPLE = ["-p", "support.sample", "-m", "not slow", "--ignore=tests/installation/test_structure.py"]


def call(*command: object) -> None:
    if status := subprocess.run(list(map(str, command)), cwd=ROOT).returncode:
        sys.exit(status)


def interpreter(version: str) -> Path:
    found = shutil.which(f"python{version}")
    if found and not subprocess.run([found, "--version"], capture_output=True).returncode:  # pyenv's may be off
        return Path(found)
    prefix = ROOT / "build" / f"python{version}"
    if not (prefix / "bin/python").exists():
        if not shutil.which("micromamba"):
            sys.exit(f"this needs python{version} or micromamba on the PATH")
        call("micromamba", "create", "--quiet", "--yes", "--prefix", prefix, "-c", "conda-forge", f"python={version}")
    return prefix / "bin/python"


def floors() -> list[str]:
    requirements = map(Requirement, PROJECT["dependencies"] + PROJECT["optional-dependencies"]["llm"])
    return [
        f"{each.name}=={limit.version}" for each in requirements for limit in each.specifier if limit.operator == ">="
    ]


def prepared(end: str, version: str, pins: list[str]) -> Path:
    """The interpreter of that end's environment."""
    print(f"Installing the {end} end: Python {version}", *pins, sep=", ", flush=True)
    folder = ROOT / "build" / f"{end}-{version}"
    call(interpreter(version), "-m", "venv", "--without-pip", folder)
    tools = [tool for tool in PROJECT["optional-dependencies"]["dev"] if Requirement(tool).name not in NOT_INSTALLED]
    pip = [sys.executable, "-m", "pip", "--python", folder / "bin/python", "--disable-pip-version-check"]
    call(*pip, "install", "--quiet", "--no-compile", "--upgrade", "--upgrade-strategy=eager", "-e", ".", *tools, *pins)
    return folder / "bin/python"


def passes(python: Path) -> bool:
    variables = {name: value for name, value in os.environ.items() if name != "CI"}  # OpenCL's tests may skip
    command = [python, "-m", "pytest", "--quiet", "-p", "no:cacheprovider", *(sys.argv[1:] or SAMPLE)]
    done = subprocess.run(command, cwd=ROOT, env=variables, capture_output=True, text=True)
    print(f"\n{python.parents[1].name}:\n{done.stdout}{done.stderr}", flush=True)
    return not done.returncode


if __name__ == "__main__":
    ends = prepared("oldest", PYTHONS[0], floors()), prepared("newest", PYTHONS[-1], [])
    with ThreadPoolExecutor() as pool:
        sys.exit(not all(list(pool.map(passes, ends))))
