"""Float attention in the spellings that exporters use, with masks for it."""

import numpy as np

import nnkiln
from nnkiln.graph import DType, Model
from nnkiln.ops.builder import GraphBuilder
from support import f32, tensor
from support.guard import guarded

RNG = np.random.default_rng(0)
LOWEST = np.finfo(np.float32).min


def added(graph, scores, mask):
    return graph.apply("ADD", scores, mask)


def scaled(graph, scores, mask):
    return graph.apply("ADD", graph.apply("MUL", scores, graph.constant(np.float32(0.3))), mask)


def capped(graph, scores, mask):
    return graph.apply("ADD", graph.apply("TANH", scores), mask)


def capped_afterwards(graph, scores, mask):
    return graph.apply("TANH", graph.apply("ADD", scores, mask))


def selected(graph, scores, mask):
    shown = graph.apply("GREATER", mask, graph.constant(np.float32(-1)), like=tensor(DType.BOOL))
    return graph.apply("SELECT_V2", shown, scores, graph.constant(np.float32(-1e4)), like=f32())


def unmasked(graph, scores, mask):
    return scores


def attention(heads, rows, places, depth=16, columns=16, *, between=added, layout=(0, 1), beta=1.0, mask_rows=None):
    """`layout` says, for the keys and the values, whether their places come last."""
    graph = GraphBuilder()
    sizes = zip((depth, columns), layout, strict=True)
    q = graph.input(f32(heads, rows, depth))
    k, v = (graph.input(f32(heads, *((n, places) if is_last else (places, n)))) for n, is_last in sizes)
    mask = graph.input(f32(1, mask_rows or rows, places))
    scores = between(graph, graph.apply("BATCH_MATMUL", q, k, adj_y=not layout[0]), mask)
    mixed = graph.apply("BATCH_MATMUL", graph.apply("SOFTMAX", scores, beta=beta), v, adj_y=bool(layout[1]))
    return Model((graph.finish(mixed),))


def arrays_for(model, shown):
    graph = model.subgraphs[0]
    *operands, mask = (RNG.normal(0, 0.7, graph.tensors[n].shape).astype(np.float32) for n in graph.inputs)
    return [*operands, np.where(shown, 0.1 * mask, LOWEST).astype(np.float32)]


def window(rows, places, first, width):
    last = first + np.arange(rows)[:, None]
    return (np.arange(places) <= last) & (np.arange(places) > last - width)


def assert_as_reference(model, network, arrays):
    (expected,) = nnkiln.compile(model, backend="reference").run(*arrays)
    np.testing.assert_allclose(network.run(*map(guarded, arrays))[0], expected, 0, 1e-5)
