"""Damaged and odd models. Each must give a result or an nnkiln.Error, at every step that it gets to."""

import io
import json
import os
import random
import warnings
import zipfile
from dataclasses import replace
from functools import cache
from unittest import mock

import numpy as np
from support import graphs, random_array
from support.guard import guarded, guarded_garbage, hostile_arena

import nnkiln
from fuzz import mutations, seeds
from nnkiln.backends.llvm import CpuBackend, executable, machine, runnable_isas
from nnkiln.formats import metadata, nnpackage, serialize
from nnkiln.formats.schemas.dialects import dialect
from nnkiln.graph import limits

# Of the models that pass the checks, the shares that go on to LLVM IR, and through LLVM: those steps are slow.
_LOWERED_SHARE, _COMPILED_SHARE = 0.25, 0.04
_MOST_ELEMENTS, _MOST_MULTIPLY_ADDS = 300_000, 20_000_000  # of a model that is run
_LOOP_SECONDS = 0.02
_ISAS = runnable_isas()
limits.MAX_INITIALIZATION_SECONDS = _LOOP_SECONDS


def target(number):
    rng = random.Random(number)
    os.environ["NNKILN_ISA"] = rng.choice(_ISAS)
    source = None
    while source is None:
        source = make(rng)
    return exercise(source, rng)


def make(rng):
    """A model or the bytes of one; None if the change cannot be written."""
    how = rng.random()
    with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
        if how < 0.04:
            return _package(rng)
        if how < 0.08:
            return _described(rng)
        contents, model, format = rng.choice(_rich_files()) if how < 0.14 else seeds.pick(rng)
        if how < 0.11 or 0.14 < how < 0.42:
            return mutations.changed_bytes(rng, contents)
        if how < 0.5:
            return mutations.changed_tables(rng, contents, dialect(format).schema)
        return mutations.changed_graph(rng, model, dialect(format))


@cache
def _rich_files():
    """With what the operators' tests lack: signatures, sparse and blockwise weights, embedded files."""
    return [(serialize(graphs.everything(), format), None, format) for format in ("tflite", "circle")]


@cache
def _with_metadata():
    return graphs.described(graphs.add_model(), mean=[1, 2, 3], std=[4], labels=b"a\nb\nc\n")


def _described(rng):
    entry = _with_metadata().metadata[metadata.METADATA_KEY]
    if rng.random() < 0.5:
        entry = mutations.changed_bytes(rng, entry)
    else:
        entry = mutations.changed_tables(rng, entry, metadata.SCHEMA)
    return replace(_with_metadata(), metadata={metadata.METADATA_KEY: entry})


def _package(rng):
    files, how = nnpackage.package_files(seeds.pick(rng)[0]), rng.random()
    if how < 0.25:
        files[nnpackage.MANIFEST] = mutations.changed_bytes(rng, files[nnpackage.MANIFEST])
    elif how < 0.4:
        names = ["", ".", "..", "../model.circle", "/model.circle", "a/../model.circle", "\0", "\ud800", 1, None, []]
        models = rng.choice([rng.choices(names, k=rng.randrange(3)), rng.choice(names)])
        files[nnpackage.MANIFEST] = json.dumps(rng.choice([{"models": models}] * 5 + [models])).encode()
    stream = io.BytesIO()
    with zipfile.ZipFile(stream, "w") as archive:
        for name, data in files.items():
            archive.writestr(zipfile.ZipInfo(name), data, rng.choice([zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED]))
    contents = stream.getvalue()
    directory = contents.rindex(b"PK\1\2") - 60 if how > 0.7 else 0
    return contents if how < 0.4 else contents[:directory] + mutations.changed_bytes(rng, contents[directory:])


def exercise(source, rng):
    """Take `source` as far as it goes, and say how far that was."""
    with warnings.catch_warnings(action="error"):  # NumPy's too: they would reach the user
        warnings.simplefilter("ignore", nnkiln.FallbackWarning)
        try:
            model = source if isinstance(source, nnkiln.Model) else nnkiln.load(source)
            nnkiln.graph.validate(model)
            metadata.read_metadata(model)
        except nnkiln.Error:
            return "refused by the reader"
        try:
            reference = nnkiln.compile(model, "reference")
        except nnkiln.Error:
            return "refused by an operator's checks"
        is_small = _is_small(reference)
        inputs = _inputs(reference, rng) if is_small else None
        expected = _outcome(reference, inputs) if is_small else None
        if is_small and (lot := rng.random()) >= _LOWERED_SHARE:
            return "run on the reference"
        if is_small and lot < _COMPILED_SHARE:
            _run_compiled(model, inputs, expected)
            return "run as machine code"
        with mock.patch.object(machine, "emit_object", _nothing), mock.patch.object(CpuBackend, "load", _nothing):
            try:
                nnkiln.compile(model, threads=1)
            except nnkiln.Error:
                return "refused by the compiler"
        return "compiled to IR, run on the reference" if is_small else "compiled to IR, too large to run"


def _nothing(*_):
    return b""


def _is_small(network):
    operators = network._survey.operators
    shapes = [info.shape for info in network.inputs] + [s for op in operators for s in op.output_shapes if s]
    shapes += [t.shape for subgraph in network._stages.model.subgraphs for t in subgraph.tensors]
    largest = max((np.prod([size or 1 for size in shape], dtype=float) for shape in shapes), default=0)
    return largest <= _MOST_ELEMENTS and sum(operator.multiply_adds for operator in operators) <= _MOST_MULTIPLY_ADDS


def _inputs(network, rng):
    """Wide integers are mostly small, as they may be indices."""
    source, arrays = np.random.default_rng(rng.getrandbits(32)), []
    for info in network.inputs:
        if info.dtype.hasobject:
            array = np.full(info.shape, b"a", object)
        elif info.dtype.kind in "iu" and info.dtype.itemsize >= 4:
            array = np.asarray(source.integers(rng.choice((1, 2, 4)), size=info.shape), info.dtype)
        else:
            array = random_array(info._tensor, source)
        with np.errstate(all="ignore"):
            is_whole_type = info._tensor.dtype.bits >= 8
            arrays.append(mutations.changed_array(rng, array) if is_whole_type and rng.random() < 0.3 else array)
    return arrays


def _outcome(network, inputs, out=None):
    try:
        return network.run(*inputs, out=out, timeout=_LOOP_SECONDS)
    except nnkiln.Error as error:
        return error


def _run_compiled(model, inputs, expected):
    """The inputs, the outputs and the arena each end at an unmapped page. Integer models must match the reference."""
    has_result = not isinstance(expected, nnkiln.Error)
    copies = [guarded(array) for array in inputs]
    with mock.patch.object(executable, "aligned_zeros", hostile_arena):
        network = nnkiln.compile(model, threads=1)
        is_fixed = has_result and all(None not in operator.output_shapes for operator in network._survey.operators)
        results = _outcome(network, copies, list(map(guarded_garbage, expected)) if is_fixed else None)
    assert all(x.dtype.hasobject or x.tobytes() == y.tobytes() for x, y in zip(copies, inputs, strict=True))
    names = [operator.name for subgraph in model.subgraphs for operator in subgraph.operators]
    if not has_result or any(word in name for name in names for word in ("RANDOM", "MULTINOMIAL", "WHILE")):
        return
    try:
        assert not isinstance(results, nnkiln.Error), results
        if not any(t.dtype.numpy.kind in "fc" for subgraph in model.subgraphs for t in subgraph.tensors):
            for result, wanted in zip(results, expected, strict=True):
                np.testing.assert_array_equal(result, wanted, strict=True)
    except AssertionError as error:
        error.add_note(f"of {names[0]}")
        raise
