"""Runs the same bytes in LiteRT's reference kernels, on our reference and on each compiled back end, and compares."""

import numpy as np
import pytest

import nnkiln
from nnkiln.formats import serialize
from nnkiln.graph import Model
from support import opencl, sizes
from support.guard import guarded, guarded_garbage
from support.models import random_inputs

COMPILED = ["cpu", "opencl"] if opencl.IS_COMPARED else ["cpu"]
BACKENDS = ["reference", *COMPILED]


def litert_interpreter(contents, resolver="BUILTIN_REF", **options):
    from ai_edge_litert.interpreter import Interpreter, OpResolverType

    return Interpreter(model_content=contents, experimental_op_resolver_type=OpResolverType[resolver], **options)


def invoke(interpreter, inputs):
    details = interpreter.get_input_details()
    for detail, array in zip(details, inputs, strict=True):
        if tuple(detail["shape"]) != array.shape:
            interpreter.resize_tensor_input(detail["index"], array.shape)
    interpreter.allocate_tensors()  # does nothing unless it is the first call or a size changed
    for detail, array in zip(details, inputs, strict=True):
        if array.size:
            interpreter.set_tensor(detail["index"], array)
    interpreter.invoke()
    return [_output(interpreter, detail) for detail in interpreter.get_output_details()]


def _output(interpreter, detail):
    return (
        interpreter.get_tensor(detail["index"]) if detail["shape"].all() else np.empty(detail["shape"], detail["dtype"])
    )


def run_litert(model, inputs, resolver="BUILTIN_REF"):
    return invoke(litert_interpreter(serialize(model) if isinstance(model, Model) else model, resolver), inputs)


def assert_matches(actual, expected, *, atol=1e-5, ulps=5, steps=0, what=""):
    """Integers differ by at most `steps`, and floats by `atol` plus `ulps` units in the last place.

    That is NNAPI's rule for one operator. `atol` grows with the median magnitude once that passes 1, since a sum that
    cancels keeps the rounding errors of its terms. NaNs and infinities must be in the same places.
    """
    if expected.dtype.kind == "S":
        expected = expected.astype(object)
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape), what
    if expected.dtype.kind in "fc":
        magnitudes = np.abs(expected[np.isfinite(expected)]).astype(np.float64)
        typical = max(1.0, np.median(magnitudes)) if magnitudes.size else 1.0
        wide, epsilon = np.promote_types(expected.dtype, np.float64), float(np.finfo(expected.dtype).eps)
        np.testing.assert_allclose(
            actual.astype(wide), expected.astype(wide), ulps * epsilon, atol * typical, equal_nan=True, err_msg=what
        )
    elif steps and expected.dtype.kind in "iu":
        np.testing.assert_allclose(actual.astype(np.int64), expected.astype(np.int64), 0, steps, err_msg=what)
    else:
        np.testing.assert_array_equal(actual, expected, err_msg=what)


def _assert_all_match(actual, expected, what, tolerance):
    assert len(actual) == len(expected), what
    for position, (ours, theirs) in enumerate(zip(actual, expected, strict=True)):
        assert_matches(ours, theirs, what=f"{what}, output {position}", **tolerance)


def _as_arrays(values, specs):
    values = [values] if isinstance(values, np.ndarray | np.generic) else values
    return [np.asarray(value, spec.dtype) for value, spec in zip(values, specs, strict=True)]


def check(
    model, inputs=None, *, seed=0, runs=1, compiled=True, expected=None, format="tflite", resolver="BUILTIN_REF",
    litert_steps=0, **tolerance,
):  # fmt: skip
    """Assert that our reference agrees with LiteRT, and each compiled back end with our reference.

    inputs: a list of arrays; random if left out, and then new for each of the `runs`, through which state carries on.
    compiled: False lets operators fall back to the reference.
    expected: stands in for LiteRT. An array, a list of them, or a function from the input arrays to either.
    format: "circle" for what TFLite cannot store, which needs `expected`.
    resolver: the name of another of LiteRT's `OpResolverType`s, for an operator that its reference kernels lack.
    litert_steps: how far integers may be from LiteRT's or `expected`; the back ends must still agree exactly.
    tolerance: `atol`, `ulps` and `steps` of `assert_matches`. Say why wherever you pass one.
    """
    contents, rng = serialize(model, format), np.random.default_rng(seed)
    reference = nnkiln.compile(contents, backend="reference")
    networks = {name: nnkiln.compile(contents, backend=name, threads=1, strict=compiled) for name in COMPILED}
    interpreter = litert_interpreter(contents, resolver) if expected is None else None
    for run in range(runs):
        arrays = random_inputs(model, rng) if inputs is None else _as_arrays(inputs, reference.inputs)
        if interpreter:
            wanted = invoke(interpreter, arrays)
        else:
            wanted = _as_arrays(expected(*arrays) if callable(expected) else expected, reference.outputs)
        outputs = reference.run(*arrays)
        what = f"reference against {'LiteRT' if interpreter else 'expected'}, seed {seed}, run {run}"
        _assert_all_match(outputs, wanted, what, {"steps": litert_steps} | tolerance)
        for name, network in networks.items():
            copies = [guarded(array) for array in arrays]
            results = network.run(*copies, out=[guarded_garbage(output) for output in outputs])
            _assert_all_match(results, outputs, f"{name} against reference, seed {seed}, run {run}", tolerance)
            _assert_all_match(copies, arrays, f"{name} changed an input", {"atol": 0, "ulps": 0})
    for name in ("cpu", "opencl") if "opencl" in COMPILED else ("cpu",):
        if sizes.is_sampled(contents, name):
            check_other_sizes(contents, arrays, rng, name, **tolerance)
    return outputs


def check_other_sizes(contents, arrays, rng, backend="cpu", **tolerance):
    """A general program gives what the reference does at each size, or refuses it as that does."""
    reference, network = nnkiln.compile(contents, "reference"), sizes.general_network(contents, backend=backend)
    for resized in sizes.variations(arrays, rng):
        what = f"a general program on {backend} at {[array.shape for array in resized]}"
        try:
            outputs = reference.clone().run(*resized)
        except nnkiln.Error as error:
            with pytest.raises(type(error)):
                network.clone().run(*resized)
        else:
            results = network.clone().run(*map(guarded, resized), out=[guarded_garbage(output) for output in outputs])
            _assert_all_match(results, outputs, what, tolerance)


def check_refused(model, match=None, *, format="tflite"):
    contents = serialize(model, format)
    for backend in BACKENDS:
        with pytest.raises((nnkiln.ModelError, nnkiln.UnsupportedError), match=match):
            nnkiln.compile(contents, backend=backend)


def check_fails(model, inputs=None, match=None, *, format="tflite"):
    contents = serialize(model, format)
    for backend in BACKENDS:
        network = nnkiln.compile(contents, backend=backend, threads=1)
        arrays = random_inputs(model, np.random.default_rng(0)) if inputs is None else inputs
        with pytest.raises((nnkiln.ExecutionError, nnkiln.InputError), match=match):
            network.run(*map(guarded, _as_arrays(arrays, network.inputs)))
