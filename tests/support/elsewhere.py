"""A pytest plugin, `-p support.elsewhere`, that holds another system to the bytes of this one.

With `--record`, LiteRT's answers are kept in a folder. Without, they come from there, and LiteRT need not be installed.
"""

import zlib
from collections import Counter, defaultdict

import numpy as np
import pytest

from support import oracle, sizes

_CORPUS_TESTS = ("test_the_reference_agrees_with_litert", "test_compiled_code_agrees_with_the_reference")
_running = []


def pytest_addoption(parser):
    parser.addoption("--answers", required=True, help="the folder for LiteRT's answers")
    parser.addoption("--record", action="store_true")
    parser.addoption("--compiled", help="the one back end that `check` compares, such as c")
    parser.addoption("--each", type=int, help="keep only so many tests of each file under tests/ops")
    parser.addoption("--models", default="", help="keep only these of the corpus, apart by commas")


def pytest_configure(config):
    invoke, calls, is_recording = oracle.invoke, Counter(), config.getoption("record")

    def answer(interpreter, inputs):
        calls[test := _number(_running[-1])] += 1
        path = config.rootpath / config.getoption("answers") / f"{test}-{calls[test]}.npz"
        if is_recording:
            outputs = invoke(interpreter, inputs)
            np.savez(path, *(each.astype(np.bytes_) if each.dtype.hasobject else each for each in outputs))
            return outputs
        with np.load(path) as saved:
            return list(saved.values())

    oracle.invoke = answer
    if name := config.getoption("compiled"):
        oracle.COMPILED[:], oracle.BACKENDS[:] = [name], ["reference", name]
        sizes.is_sampled = lambda *_: False  # it has no general programs
    if not is_recording:
        oracle.litert_interpreter = lambda *_: "recorded"


def pytest_runtest_setup(item):
    _running.append(item)


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    """A smaller share is part of a larger one, so one recording serves all."""
    kept, files, models = [], defaultdict(list), config.getoption("models").split(",")
    for item in items:
        if item.nodeid.startswith("tests/corpus/") and any(models):
            is_wanted = item.originalname in _CORPUS_TESTS and item.callspec.params["name"] in models
            kept += [item] * is_wanted
        elif item.nodeid.startswith("tests/ops/"):
            files[item.path] += [item] * (not item.get_closest_marker("slow"))
        else:
            kept.append(item)
    items[:] = kept + [item for tests in files.values() for item in sorted(tests, key=_number)[: config.option.each]]


def _number(item):
    return zlib.crc32(item.nodeid.encode())
