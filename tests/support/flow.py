"""Small models with loops, branches, variables and signatures."""

from dataclasses import replace

import numpy as np

from nnkiln.graph import DType, Operator, Signature
from nnkiln.ops.builder import GraphBuilder
from support.models import boolean, f32, i32, model_of, tensor

HANDLE = tensor(DType.RESOURCE)


def graph(inputs, build):
    """The subgraph of `build(builder, *input indices)`, which returns the output's index or a sequence of them."""
    builder = GraphBuilder()
    named = (replace(t, name=t.name or f"input_{position}") for position, t in enumerate(inputs))
    outputs = build(builder, *map(builder.input, named))
    return builder.finish(*([outputs] if isinstance(outputs, int) else outputs))


def ints(builder, value):
    return builder.constant(np.array(value, np.int32))


def floats(builder, value):
    return builder.constant(np.array(value, np.float32))


def loop(builder, carried, test=1, body=2):
    like = [builder.tensors[number] for number in carried]
    return builder.apply_many("WHILE", carried, like, cond_subgraph_index=test, body_subgraph_index=body)


def counted_loop(carried, step, count=None):
    """`for i in range(count): carried = step(builder, i, *carried)`. Without `count`, that is the first input."""

    def main(b, *inputs):
        limit = [] if count is None else [ints(b, count)]
        return loop(b, [ints(b, 0), *limit, *inputs])[2:]

    def body(b, i, limit, *values):
        return [b.apply("ADD", i, ints(b, 1)), limit, *step(b, i, *values)]

    inside = [i32(), i32(), *carried]
    test = graph(inside, lambda b, i, limit, *_: b.apply("LESS", i, limit, like=boolean()))
    return model_of(graph(inside[1 if count is None else 2 :], main), test, graph(inside, body))


def handle(builder, name):
    return builder.apply_many("VAR_HANDLE", [], [HANDLE], container="", shared_name=name)[0]


def read(builder, name, like):
    return builder.apply("READ_VARIABLE", handle(builder, name), like=like)


def assign(builder, name, value):
    builder.append(Operator("ASSIGN_VARIABLE", (handle(builder, name), value), ()))
    return []


def call_once(builder, subgraph):
    builder.append(Operator("CALL_ONCE", (), (), {"init_subgraph_index": subgraph}))


def accumulator():
    """The signature "add" adds `x` to a total that starts at [1, 2], and "scaled" gives the total times `by`."""

    def add(b, x):
        call_once(b, 2)
        total = b.apply("ADD", read(b, "total", f32(2)), x)
        assign(b, "total", total)
        return total

    def scaled(b, by):
        call_once(b, 2)
        return b.apply("MUL", read(b, "total", f32(2)), by)

    adding, scaling = graph([f32(2)], add), graph([f32(2)], scaled)
    signatures = (
        Signature("add", 0, {"x": 0}, {"total": adding.outputs[0]}),
        Signature("scaled", 1, {"by": 0}, {"product": scaling.outputs[0]}),
    )
    return model_of(adding, scaling, graph([], lambda b: assign(b, "total", floats(b, [1, 2]))), signatures=signatures)
