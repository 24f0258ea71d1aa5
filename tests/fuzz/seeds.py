"""The models that fuzzing starts from: those of the operators' own tests, so whatever is tested is also fuzzed.

This module is also the pytest plugin that gathers them, by keeping each model where a test would check it.
"""

import contextlib
import os
import subprocess
import sys
from collections import defaultdict
from functools import cache
from pathlib import Path

import nnkiln
from nnkiln.formats import serialize

TESTS = Path(__file__).parents[1]
FOLDER_VARIABLE = "NNKILN_FUZZ_SEEDS"
_MOST_BYTES, _MOST_ELEMENTS, _MOST_OF_A_KIND = 12_000, 20_000, 2
_MOST_OPERATORS, _MOST_SUBGRAPHS = 12, 6  # the work may double with each level of branches
_kept = defaultdict(int)


def use(folder):
    """Take the seeds from `folder`, which is filled first if it is new."""
    os.environ[FOLDER_VARIABLE] = str(folder.resolve())
    if not folder.exists():
        _gather(folder)
    for family in _families():  # once, rather than in each child
        for path in family:
            _loaded(path)


def _gather(folder):
    folder.mkdir(parents=True, exist_ok=True)
    options = ["-p", __name__, "-p", "no:cacheprovider", "-m", "not slow", "--tb=no", "--assert=plain", TESTS / "ops"]
    environment = os.environ | {"PYTHONPATH": str(TESTS), "NNKILN_TEST_OPENCL": "off"}
    done = subprocess.run([sys.executable, "-m", "pytest", *options], env=environment, capture_output=True, text=True)
    assert any(folder.iterdir()), done.stdout + done.stderr


@cache
def _families():
    """The files by the operators in them, so that an operator with few tests gets as many cases as any other."""
    families = defaultdict(list)
    for path in sorted(Path(os.environ[FOLDER_VARIABLE]).iterdir()):
        families[path.name.partition("@")[0]].append(path)
    return list(families.values())


@cache
def _loaded(path):
    contents = path.read_bytes()
    return contents, nnkiln.load(contents), path.suffix[1:]


def pick(rng):
    """A seed's bytes, model and format."""
    return _loaded(rng.choice(rng.choice(_families())))


def _keep(model, *_, format="tflite", **__):
    operators = [operator for subgraph in model.subgraphs for operator in subgraph.operators]
    tensors = [tensor for subgraph in model.subgraphs for tensor in subgraph.tensors]
    names = sorted({operator.name.replace(":", "_") for operator in operators})
    kind = *names, *((t.dtype, t.data is None, t.sparsity is None) for t in tensors)
    if (
        len(operators) <= _MOST_OPERATORS
        and len(model.subgraphs) <= _MOST_SUBGRAPHS
        and _kept[kind] < _MOST_OF_A_KIND * (1 + 4 * (len(tensors) < 8))
        and sum(t.size for t in tensors) <= _MOST_ELEMENTS
    ):
        with contextlib.suppress(nnkiln.Error):
            if len(contents := serialize(model, format)) <= _MOST_BYTES:
                _kept[kind] += 1
                family = names[0] if len(names) == 1 else f"{max(names, key=len)}+"
                name = f"{family}@{sum(_kept.values()):05}.{format}"
                (Path(os.environ[FOLDER_VARIABLE]) / name).write_bytes(contents)


def pytest_configure():
    import pytest
    import support

    def keep_and_stop(model, *_, **__):
        _keep(model if isinstance(model, nnkiln.Model) else nnkiln.load(model))
        pytest.skip()

    support.check = support.check_fails = _keep
    support.check_refused = lambda *_, **__: None
    nnkiln.compile = keep_and_stop
