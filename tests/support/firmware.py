"""Exports a model and runs it on an emulated board, in its exact arena and stack."""

from dataclasses import replace

import numpy as np

import nnkiln
from nnkiln.export import export_model
from nnkiln.export.boards import board_for
from nnkiln.export.emulation import emulate
from support.models import random_inputs
from support.needs import require_programs
from support.oracle import assert_matches

SANITIZERS = ("-fsanitize=address,undefined,float-cast-overflow", "-fno-sanitize-recover=all")


def installed(target, float_abi="soft"):
    """The target's board, with sanitizers for C source. Outside CI, the test skips if the tools are missing."""
    board = board_for(target, float_abi)
    require_programs(*board.missing_tools())
    return board if target.triple else replace(board, compiler=(*board.compiler, *SANITIZERS))


def check_exported(model, target, inputs=None, *, float_abi="soft", tolerance=None, **options):
    """Two runs in a row, or one for each list of `inputs`, give what the reference does. Returns the package."""
    package = export_model(model, target, **options)
    board, rng = installed(package.target, float_abi), np.random.default_rng(0)
    inputs = inputs or [random_inputs(model, rng) for _ in range(2)]
    reference = nnkiln.compile(model, "reference", signature=options.get("signature"))
    expected = [reference.run(*arrays) for arrays in inputs]
    for runs in emulate(package, board, inputs):
        for run, wanted in zip(runs, expected, strict=True):
            assert run.status == 0
            for ours, theirs in zip(run.outputs, wanted, strict=True):
                assert_matches(ours, theirs, what=target, **(tolerance or {}))
    return package
