"""Whatever is public stays for ever, so each change to it must show in public_interface.txt.

After an addition, write that file again with `python tests/installation/test_public_interface.py`.
"""

import contextlib
import enum
import importlib
import inspect
import io
import json
import re
import tempfile
from pathlib import Path
from typing import get_args

import numpy as np
import pytest
import typer

import nnkiln
from nnkiln.backends import BackendName, Precision
from nnkiln.backends.firmware.targets import TARGETS
from nnkiln.cli.app import app
from nnkiln.llm.chat import Chat
from nnkiln.nnapi.c import header

PINNED = Path(__file__).with_name("public_interface.txt")
MODULES = ("nnkiln", "nnkiln.litert", "nnkiln.nnapi")
MADE_BY_FUNCTIONS = (
    "nnkiln.Model",
    "nnkiln.Network",
    "nnkiln.nnapi.Device",
    "nnkiln.nnapi.Event",
    "nnkiln.nnapi.Memory",
)
EXAMPLE = Path(__file__).parents[2] / "examples/digits_int8.tflite"
COMMANDS = {
    "run": "{}/digit.png --top 1",
    "inspect": "",
    "bench": "--against litert --seconds 0 --rounds 1",
    "profile": "--runs 1",
    "compare": "",
    "batch": "{}/digit.png --top 1 --workers 1 -o results.jsonl",
    "convert": "model.circle --check",
    "export": "--target c -o .",
    "quantize": "{}/digits.npy -o small.tflite",
}


def call_of(function):
    """Its parameters and their defaults, without the annotations, whose spelling varies with Python."""
    parameters = inspect.signature(function).parameters.values()
    return str(inspect.Signature([parameter.replace(annotation=parameter.empty) for parameter in parameters]))


def members(name, kind):
    """Those that nnkiln defines: what comes from a standard base class varies with Python."""
    ours = [base for base in kind.__mro__ if base.__module__.startswith("nnkiln")]
    names = {member for base in ours for member in (*vars(base), *inspect.get_annotations(base))}
    for member in sorted(member for member in names if not member.startswith("_")):
        value = getattr(kind, member, None)
        yield f"{name}.{member}{call_of(value) if inspect.isroutine(value) else ''}"


def described(name, value):
    if not inspect.isclass(value):
        yield f"{name}{call_of(value) if callable(value) else ''}"
    elif issubclass(value, enum.Enum):
        yield from (f"{name}.{key} = {member.value}" for key, member in value.__members__.items())
    elif issubclass(value, BaseException):
        yield f"{name} is {' and '.join(base.__name__ for base in value.__bases__)}"
        yield from members(name, value)
    else:
        is_made_by_users = "__init__" in vars(value) and name not in MADE_BY_FUNCTIONS
        yield f"{name}{call_of(value) if is_made_by_users else ''}"
        yield from members(name, value)


def returned_objects():
    """Users never name these classes, but do use their attributes."""
    net = nnkiln.compile(EXAMPLE, "reference")
    profile = net.profile(np.zeros(net.inputs[0].shape, net.inputs[0].dtype))
    objects = {"inputs[0]": net.inputs[0], "inputs[0].quantization": net.inputs[0].quantization}
    objects |= {"placement[0]": net.placement[0], "profile()": profile, "profile()[0]": profile[0]}
    for name, value in (objects | {"profile()[0].operators[0]": profile[0].operators[0]}).items():
        yield from members(f"nnkiln.Network.{name}", type(value))
    yield from members("nnkiln.LanguageModel.chat()", Chat)


def commands():
    for name, command in sorted(typer.main.get_command(app).commands.items()):
        yield f"$ nnkiln {name}"
        for parameter in command.params:
            if not getattr(parameter, "hidden", False):
                yield f"$ nnkiln {name} {' '.join(parameter.opts + parameter.secondary_opts)}"
    choices = {"--backend": get_args(BackendName), "--precision": get_args(Precision), "--target": TARGETS}
    yield from (f"{option} takes {' '.join(names)}" for option, names in choices.items())


def keys_of(value, path=""):
    """A list stands for its first item."""
    if isinstance(value, list):
        yield from keys_of(value[0], f"{path}[]") if value else ()
    elif isinstance(value, dict):
        yield from [f"{path or '.'} has {' '.join(value)}"] if value else ()
        for key, item in value.items():
            yield from keys_of(item, f"{path}.{key}")


def what_commands_write():
    """The keys of their JSON, and the names in an export's header."""
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        for name, options in COMMANDS.items():
            with contextlib.redirect_stdout(io.StringIO()) as printed:
                words = [word.format(EXAMPLE.parent) for word in options.split()]
                model = EXAMPLE.with_name("digits_f32.tflite") if name == "quantize" else EXAMPLE
                app([name, str(model), *words, "--json"], standalone_mode=False)
            yield from (f"$ nnkiln {name} --json: {keys}" for keys in keys_of(json.loads(printed.getvalue())))
        yield from (f"results.jsonl: {keys}" for keys in keys_of(json.loads(Path("results.jsonl").read_text())))
        names = dict.fromkeys(re.findall(r"\bmodel_\w+", Path("model.h").read_text(), re.IGNORECASE))
        yield from (f"model.h: {name}" for name in names)


def variables():
    sources = "".join(path.read_text("utf-8") for path in Path(nnkiln.__file__).parent.rglob("*.py"))
    return sorted({f"${name}" for name in re.findall(r'"(NNKILN_[A-Z_]*[A-Z])"', sources)})


def c_functions():
    yield from (f"{function.returns} {function.name}({function.parameters});" for function in header.functions())
    declared = (Path(nnkiln.__file__).parent / "litert/c/c_api.h").read_text()
    yield from re.findall(r"^[\w* ]+ TfLite\w+\(.*\);$", declared, re.MULTILINE)


def interface():
    for module in map(importlib.import_module, MODULES):
        for name in sorted(module.__all__):
            yield from described(f"{module.__name__}.{name}", getattr(module, name))
    yield from (*returned_objects(), *commands(), *what_commands_write(), *variables(), *c_functions())


@pytest.mark.slow
def test_the_public_interface_is_the_pinned_one():
    assert list(interface()) == PINNED.read_text().splitlines()


if __name__ == "__main__":
    PINNED.write_text("".join(f"{line}\n" for line in interface()))
