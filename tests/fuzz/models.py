"""Damaged and odd models. Each must give a result or an nnkiln.Error, at every step that it gets to."""

import io
import json
import os
import random
import warnings
import zipfile
from dataclasses import dataclass, replace
from functools import cache
from unittest import mock

import numpy as np
from support import bundles, graphs, random_array, sizes
from support.conversions import operator_names
from support.guard import guarded, guarded_garbage, hostile_arena

import nnkiln
from fuzz import mutations, seeds
from nnkiln.backends.cpu import CpuBackend, machine, runnable_isas
from nnkiln.backends.cpu.host import executable
from nnkiln.backends.firmware.targets import TARGETS
from nnkiln.export import export_model
from nnkiln.formats import converting, metadata, nnpackage, serialize
from nnkiln.formats.bundles import PREAMBLE, SCHEMA
from nnkiln.formats.schemas.dialects import dialect
from nnkiln.graph import OutOfMemory, limits
from nnkiln.graph.errors import add_note, filtered_warnings

_MOST_ELEMENTS, _MOST_MULTIPLY_ADDS = 300_000, 20_000_000  # of a model that is run
_LOOP_SECONDS = 0.25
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
    with np.errstate(all="ignore"), filtered_warnings("ignore"):
        if how < 0.02:
            return _bundle(rng)
        if how < 0.05:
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
    files, how = nnpackage.files_around(seeds.pick(rng)[0], {}), rng.random()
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


def _bundle(rng):
    """The changes go to the header or the directory, since other cases change the model."""
    model = seeds.pick(rng)[0]
    if rng.random() < 0.4:
        members = {"METADATA": b"", rng.choice(["TF_LITE_PREFILL_DECODE", "a.tflite"]): model}
        contents = bundles.task(members, rng.choice([zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED]))
        contents = bundles.task({"inner.task": contents}) if rng.random() < 0.2 else contents
        start, end = rng.choice([(0, 100), (contents.index(b"PK\1\2"), len(contents))])
        return contents[:start] + mutations.changed_bytes(rng, contents[start:end]) + contents[end:]
    sections = (bundles.SETTINGS, b""), (bundles.MODEL, model, "prefill_decode"), (bundles.WEIGHTS, b"1", "embedder")
    contents, start = bundles.litertlm(*sections), PREAMBLE.size
    end = PREAMBLE.unpack_from(contents)[-1]
    if rng.random() < 0.5:
        head = mutations.changed_bytes(rng, contents[:end])
    else:
        header = mutations.changed_tables(rng, contents[start:end], SCHEMA)
        head = contents[: start - 8] + (start + len(header)).to_bytes(8, "little") + header
    return head + contents[len(head) :]


def exercise(source, rng):
    """Take `source` as far as it goes, and say how far that was."""
    with filtered_warnings("error"):  # NumPy's too: they would reach the user
        warnings.simplefilter("ignore", nnkiln.FallbackWarning)
        try:
            model = source if isinstance(source, nnkiln.Model) else nnkiln.load(source)
            nnkiln.graph.validate(model)
            metadata.read_metadata(model)
        except nnkiln.Error:
            return "refused by the reader"
        try:
            reference = nnkiln.compile(model, "reference")
        except OutOfMemory:
            return _to_ir(model)
        except nnkiln.Error:
            return "refused by an operator's checks"
        if not _is_small(reference):
            return _to_ir(model)
        inputs = _inputs(reference, rng)
        case = _Case(rng, model, inputs, _outcome(reference, inputs))
        # Few changes to a file's bytes both pass the checks and alter the code, so those get less of the time.
        shares = [share / (1 if source is model else _CHANGED_FILE_DISCOUNT) for share in _NEXT_STEPS.values()]
        (step,) = rng.choices([*_NEXT_STEPS, None], [*shares, 1 - sum(shares)])
        return step(case) if step else "run on the reference only"


@dataclass
class _Case:
    rng: random.Random
    model: nnkiln.Model
    inputs: list
    expected: list | nnkiln.Error

    @property
    def is_predictable(self):
        """Whether another way to run the model must give a result too."""
        is_open = any(
            word in name for name in operator_names(self.model) for word in ("RANDOM", "MULTINOMIAL", "WHILE")
        )
        return not (is_open or isinstance(self.expected, nnkiln.Error))

    def run(self, network, inputs, out=None):
        """Where a result is due, the clock must not decide: converting a recurrent layer, for one, makes a loop."""
        return _outcome(network, inputs, out, None if self.is_predictable else _LOOP_SECONDS)

    def check(self, results, must_be_equal):
        try:
            assert not isinstance(results, nnkiln.Error), results
            for result, wanted in zip(results, self.expected, strict=True) if must_be_equal else ():
                np.testing.assert_array_equal(result, wanted, strict=True)
        except AssertionError as error:
            add_note(error, f"of {next(iter(operator_names(self.model)), 'no operator')}")
            raise


def _to_ir(model):
    def nothing(*_):
        return mock.Mock(contents=bytes)

    def load(*_):
        return mock.Mock(backend_name="", arena_bytes=0)

    with mock.patch.object(machine, "generate", nothing), mock.patch.object(CpuBackend, "load", load):
        try:
            nnkiln.compile(model, threads=1)
        except nnkiln.Error:
            return "refused by the compiler"
    return "too large to run, and compiled to LLVM IR"


def _is_small(network):
    operators = network._engine.survey.operators
    shapes = [info.shape for info in network.inputs] + [s for op in operators for s in op.output_shapes if s]
    shapes += [t.shape for subgraph in network._engine.code.model.subgraphs for t in subgraph.tensors]
    largest = max((np.prod([size or 1 for size in shape], dtype=float) for shape in shapes), default=0)
    return largest <= _MOST_ELEMENTS and sum(operator.multiply_adds for operator in operators) <= _MOST_MULTIPLY_ADDS


def _inputs(network, rng):
    """Wide integers are mostly small, as they may be indices."""
    source, arrays = np.random.default_rng(rng.getrandbits(32)), []
    for info, tensor in zip(network.inputs, network._engine.inputs, strict=True):
        if info.dtype.hasobject:
            array = np.full(info.shape, b"a", object)
        elif info.dtype.kind in "iu" and info.dtype.itemsize >= 4:
            array = np.asarray(source.integers(rng.choice((1, 2, 4)), size=info.shape), info.dtype)
        else:
            array = random_array(tensor, source)
        with np.errstate(all="ignore"):
            is_whole_type = tensor.dtype.bits >= 8
            arrays.append(mutations.changed_array(rng, array) if is_whole_type and rng.random() < 0.3 else array)
    return arrays


def _outcome(network, inputs, out=None, timeout=_LOOP_SECONDS):
    try:
        return network.run(*inputs, out=out, timeout=timeout)
    except nnkiln.Error as error:
        return error


def _run_compiled(case):
    """The inputs, the outputs and the arena each end at an unmapped page. Integer models must match the reference."""
    copies = [guarded(array) for array in case.inputs]
    with mock.patch.object(executable, "aligned_zeros", hostile_arena):
        network = nnkiln.compile(case.model, threads=1)
        is_fixed = all(None not in operator.output_shapes for operator in network._engine.survey.operators)
        has_targets = is_fixed and not isinstance(case.expected, nnkiln.Error)
        results = case.run(network, copies, list(map(guarded_garbage, case.expected)) if has_targets else None)
    assert all(x.dtype.hasobject or x.tobytes() == y.tobytes() for x, y in zip(copies, case.inputs, strict=True))
    if case.is_predictable:
        tensors = (tensor for subgraph in case.model.subgraphs for tensor in subgraph.tensors)
        case.check(results, must_be_equal=not any(tensor.dtype.numpy.kind in "fc" for tensor in tensors))
    return "run as machine code"


def _run_resized(case):
    """The same on a general program, at some other size."""
    *_, inputs = sizes.variations(case.inputs, np.random.default_rng(case.rng.getrandbits(32)), case.rng.randint(1, 4))
    if any(x.size > 4 * max(y.size, 64) for x, y in zip(inputs, case.inputs, strict=True)):
        return "too large when resized"
    expected = _outcome(nnkiln.compile(case.model, "reference"), inputs)
    return _run_compiled(replace(case, inputs=inputs, expected=expected)) + ", resized"


def _convert(case):
    """What is written must load and run. Where nothing was rewritten, it must give the same results."""
    format = case.rng.choice(["tflite", "tflite", "circle"])
    try:
        converted = converting.convert(case.model, format)
        contents = serialize(converted.model, format)
    except nnkiln.Error:
        return "refused by convert"
    written = nnkiln.load(contents)
    if case.is_predictable:
        case.check(case.run(nnkiln.compile(written, "reference"), case.inputs), must_be_equal=not converted.rewritten)
    return "converted"


def _export(case):
    target = case.rng.choice(["c", case.rng.choice(list(TARGETS))])  # C is written ten times as fast
    try:
        export_model(case.model, target, keep_inputs=case.rng.random() < 0.3, fpu=case.rng.random() < 0.8)
    except nnkiln.Error:
        return "refused by export"
    return "exported as C" if target == "c" else "exported as a library"


# Of the models that have run on the reference, the shares that go on to each slower step.
_NEXT_STEPS = {_run_compiled: 0.14, _run_resized: 0.05, _convert: 0.16, _export: 0.025}
_CHANGED_FILE_DISCOUNT = 4
