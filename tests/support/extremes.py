"""Small files that ask for a lot: long chains, wide operators, deep nesting, huge tensors and windows."""

from support import boolean, f32, model_of
from support.flow import call_once, floats, graph, loop


def chain(step, length, x=None):
    def build(g, x):
        for _ in range(length):
            x = step(g, x)
        return x

    return model_of(graph([x or f32(3, 5)], build))


def nested(call, depth, innermost=lambda g, x: g.apply("NEG", x)):
    """Subgraph k is `call(builder, x, k + 1)`. After the innermost comes a loop's test, which is false for x ≥ 0."""
    levels = [graph([f32(1)], lambda g, x, k=k: call(g, x, k + 1)) for k in range(depth)]
    test = graph([f32(1)], lambda g, x: g.apply("LESS", x, floats(g, 0), like=boolean()))
    return model_of(*levels, graph([f32(1)], innermost), test)


def composite(g, x, callee):
    return g.apply("STABLEHLO_COMPOSITE", x, decomposition_subgraph_index=callee)


def branch(g, x, callee):
    flag = g.apply("LESS", x, floats(g, 0), like=boolean())
    return g.apply("IF", flag, x, like=f32(1), then_subgraph_index=callee, else_subgraph_index=callee)


def endless_loop(at_start=False):
    """It runs for as long as its input is not zero; or, `at_start`, for ever under CALL_ONCE."""
    test = graph([f32(1)], lambda g, x: g.apply("NOT_EQUAL", x, floats(g, 0), like=boolean()))
    body = graph([f32(1)], lambda g, x: g.apply("NEG", x))
    if not at_start:
        return model_of(graph([f32(1)], lambda g, x: loop(g, [x])), test, body)
    start = graph([], lambda g: loop(g, [floats(g, [1])]) and [])
    return model_of(graph([f32(1)], lambda g, x: call_once(g, 3) or g.apply("NEG", x)), test, body, start)


def wide(name, count, **options):
    return model_of(graph([f32(2, 3)], lambda g, x: g.apply(name, *[x] * count, **options)))
