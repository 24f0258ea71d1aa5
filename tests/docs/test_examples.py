"""Runs the `sh` and `python` blocks of each page, in order, in a folder that holds nothing but examples/.
A page that talks to a language model finds a small one there too.

A page's Python blocks are one program, which starts where the first of them stands. A shell command that matches
NOT_RUN is left out, and is checked for naming only what exists.
"""

import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import typer
from support import bundles, opencl
from support.decoders import Decoder
from support.manual import PAGES, ROOT
from support.needs import require_c_library_tools, require_programs

from nnkiln.cli.app import app

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib  # which pytest requires there

NOT_RUN = {
    r"(pip|git|cd) ": "installs; tests/installation does that",
    r"(make|pytest) |python (-m fuzz|tests/|tools/)": "works on a whole clone, and may run this very test",
    r"python benchmarks/": "takes minutes, and needs models from outside the repository",
    r"python examples/train_digits\.py": "needs scikit-learn",
    r"nnkiln run yolo": "needs a model from outside the repository; tests/cli/test_objects.py runs it",
    r"nnkiln .* --ray ": "needs a cluster; tests/cli/test_batch_on_ray.py starts one",
}
NEEDS = {
    "nnapi-lib": require_c_library_tools,
    "tflite-lib": require_c_library_tools,
    "--backend opencl": opencl.require,
    "--verify": lambda: require_programs("arm-none-eabi-gcc", "qemu-system-arm"),
}
LANGUAGES = {"sh", "python", "c", "cpp", "cmake", "js", "json", "text", ""}


def commands(block):
    """Each as its words, less the variables set in front of it, and as it is written."""
    for line in block.replace("\\\n", " ").splitlines():
        words = shlex.split(line, comments=True)
        while words and re.match(r"[A-Z_]+=", words[0]):
            del words[0]
        if words:
            yield [words[0].removeprefix(".venv/bin/"), *words[1:]], line.replace(".venv/bin/", "")


def is_run(words):
    return not any(re.match(pattern, " ".join(words) + " ") for pattern in NOT_RUN)


def script_of(page):
    python = [code for language, code in page.blocks() if language == "python"]
    lines = []
    for language, code in page.blocks():
        if language == "sh":
            lines += [line for words, line in commands(code) if is_run(words)]
        elif language == "python" and python:
            lines += ["cat > page.py << 'END OF PAGE'", *python, "END OF PAGE", "python page.py"]
            python = []
    return "\n".join(lines)


@pytest.mark.slow
@pytest.mark.parametrize("page", [page for page in PAGES if script_of(page)], ids=str)
def test_the_examples_run(page, tmp_path):
    script = script_of(page)
    for word, require in NEEDS.items():
        if word in script:
            require()
    clone = tmp_path / "clone"
    shutil.copytree(ROOT / "examples", clone / "examples")
    if "model.litertlm" in script:
        (clone / "model.litertlm").write_bytes(bundles.language_bundle(Decoder(layers=1, cache=128)))
    environment = os.environ | {
        "PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]]),
        "NNKILN_CACHE_DIR": str(tmp_path / "cache"),
        "NNKILN_CACHE_MB": "100",
        "OPENBLAS_NUM_THREADS": "1",
    }
    command = ["bash", "-euxo", "pipefail", "-c", script]
    result = subprocess.run(command, cwd=clone, env=environment, input="", capture_output=True, text=True, timeout=400)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("page", PAGES, ids=str)
def test_no_example_hides_in_another_kind_of_block(page):
    for language, code in page.blocks():
        assert language in LANGUAGES
        if language in ("text", ""):
            assert not re.search(r"^\s*(\$ )?(nnkiln [a-z-]+ \S*[./]|import \w+|from \S+ import )", code, re.MULTILINE)


@pytest.mark.parametrize("page", PAGES, ids=str)
def test_the_commands_that_are_not_run_name_what_exists(page):
    targets = re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text(), re.MULTILINE)
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    blocks = [code for language, code in page.blocks() if language == "sh"]
    in_prose = [span for span in page.spans() if re.match("(make|pip|python|pytest) ", span)]
    for words, line in (each for block in blocks + in_prose for each in commands(block) if not is_run(each[0])):
        program, *arguments = words
        if program == "make":
            assert {word for word in arguments if re.fullmatch(r"\w[\w-]*", word)} <= set(targets), line
        elif program == "nnkiln":
            typer.main.get_command(app).commands[arguments[0]].make_context("nnkiln", arguments[1:])
        for names in re.findall(r"(?:nnkiln|\.)\[([\w,-]+)\]", line):
            assert set(names.split(",")) <= set(extras), line
        for path in (word for word in arguments if re.match("(benchmarks|examples|tests|tools)/", word)):
            assert list(ROOT.glob(path)), line
