"""Converts a model, and runs the file in nnkiln and on both of stock LiteRT's paths."""

import numpy as np

import nnkiln
from nnkiln.formats import converting, serialize
from support.models import random_inputs
from support.oracle import assert_matches, invoke, litert_interpreter

RESOLVERS = ("AUTO", "BUILTIN_REF")


def operator_names(model):
    return [operator.name for subgraph in model.subgraphs for operator in subgraph.operators]


def ends(model):
    main = model.subgraphs[0]
    return [(t.name, t.dtype, t.quantization) for t in (main.tensors[n] for n in (*main.inputs, *main.outputs))]


def check_converted(model, inputs=None, *, runs=1, seed=0, xnnpack_steps=0, **tolerance):
    """Assert that the .tflite computes what `model` does, and needs no second conversion. Returns it, loaded.

    `inputs` is a list of arrays, or a function from a random generator to one. State carries on through the `runs`.
    XNNPACK rounds in its own way, and so may lie `xnnpack_steps` farther off.
    """
    converted, rng = converting.convert(model), np.random.default_rng(seed)
    contents = serialize(converted.model)
    loaded = nnkiln.load(contents)
    assert not converted.lacking
    assert ends(loaded) == ends(model)
    assert converting.convert(loaded).model is loaded
    original, ours = (nnkiln.compile(each, backend="reference") for each in (model, loaded))
    interpreters = {resolver: litert_interpreter(contents, resolver) for resolver in RESOLVERS}
    for _ in range(runs):
        arrays = inputs(rng) if callable(inputs) else inputs or random_inputs(model, rng)
        results = {"nnkiln": ours.run(*arrays)} | {name: invoke(each, arrays) for name, each in interpreters.items()}
        for each in interpreters.values():  # as a user would, even an empty output
            for detail in each.get_output_details():
                each.get_tensor(detail["index"])
        expected = original.run(*arrays)
        for name, outputs in results.items():
            steps = tolerance.get("steps", 0) + (xnnpack_steps if name == "AUTO" else 0)
            for position, pair in enumerate(zip(outputs, expected, strict=True)):
                assert_matches(*pair, what=f"{name}, output {position}", **tolerance | {"steps": steps})
    return loaded
