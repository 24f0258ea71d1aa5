"""Rotary positions are one map. Attention is four products with weights, and two with the caches."""

from nnkiln.compiler import ir
from nnkiln.compiler.ir import Expr, Op, View
from nnkiln.compiler.lowering import Lowering, lowers
from nnkiln.compiler.lowering.movement import only_element
from nnkiln.compiler.lowering.numerics.transcendental import fast_exp
from nnkiln.compiler.lowering.stored_products import multiply_floats, stored_matrix
from nnkiln.graph import DType
from nnkiln.ops import Node
from nnkiln.ops.families.circle_attention import Attention, context_length, pair_distance


def _rotate(node: Node, lowering: Lowering, output: View, x: View, sines: View, cosines: View) -> View:
    distance = pair_distance(node, x.shape[-1])
    pairs = (*x.shape[:-1], x.shape[-1] // (2 * distance), 2, distance)
    x, sines, cosines = (lowering.reshape(view.broadcast_to(output.shape), pairs) for view in (x, sines, cosines))

    def element(*at: Expr) -> Expr:
        partner = x[(*at[:-2], 1 - at[-2], at[-1])]
        return x[at] * cosines[at] + ir.select(at[-2] < 1, -partner, partner) * sines[at]

    lowering.map(View.dense(output.buffer, pairs), element)
    return output


@lowers("ROPE")
def _rope(node: Node, lowering: Lowering) -> None:
    _rotate(node, lowering, lowering.output(), *map(lowering.input, range(3)))


@lowers("ATTENTION")
def _attention(node: Node, lowering: Lowering) -> None:
    heads, depth = node.input(Attention.KEYS).shape[2:]
    context = context_length(node)
    position = ir.checked_index(only_element(node, lowering, Attention.POSITION), context)

    def floats(*shape: int) -> View:
        return lowering.temporary(DType.FLOAT32, shape)

    def vector(at: Attention) -> View:
        return lowering.reshape(lowering.input(at), [node.input(at).size])

    def project(x: View, weights: Attention) -> View:
        product, row = floats(1, x.size), lowering.reshape(x, (1, x.size))
        if matrix := stored_matrix(lowering, node.input(weights), is_hybrid=False):
            multiply_floats(lowering, product, row, matrix, lambda total, *_: total)
        else:
            lowering.matmul(product, row, lowering.input(weights), lambda total, *_: total)
        return View.dense(product.buffer, (heads, depth))

    def rotated(weights: Attention) -> View:
        tables = vector(Attention.SINES), vector(Attention.COSINES)
        return _rotate(node, lowering, floats(heads, depth), project(lowering.input(Attention.TOKEN), weights), *tables)

    def cached(at: Attention, entry: View) -> View:
        """The context's part of a cache, with this token's entry."""
        cache = lowering.input(at).at(0, 0).sliced(0, 0, context)
        if not node.input(at).is_variable:
            cache = lowering.copy(floats(*cache.shape), cache)
        lowering.store_at(cache, (position, 0, 0), entry.broadcast_to((1, heads, depth)))
        return cache

    query, mask = rotated(Attention.QUERY_WEIGHTS), vector(Attention.MASK)
    keys = cached(Attention.KEYS, rotated(Attention.KEY_WEIGHTS))
    values = cached(Attention.VALUES, project(lowering.input(Attention.TOKEN), Attention.VALUE_WEIGHTS))
    scores = lowering.matmul(
        floats(heads, 1, context),
        lowering.reshape(query, (heads, 1, depth)),
        keys.transposed((1, 0, 2)),
        lambda total, _, __, place: total * depth**-0.5 + mask[place],
    )

    def of_row(combine: Op, view: View, head: Expr) -> Expr:
        return ir.reduce(combine, [context], lambda place: view[head, 0, place])

    powers = lowering.map(floats(*scores.shape), lambda h, _, p: fast_exp(scores[h, 0, p] - of_row(Op.MAX, scores, h)))
    shares = lowering.map(floats(*scores.shape), lambda h, _, p: powers[h, 0, p] * (1 / of_row(Op.ADD, powers, h)))
    mixed = lowering.matmul(floats(heads, 1, depth), shares, values.transposed((1, 2, 0)), lambda total, *_: total)
    lowering.bind(project(mixed, Attention.OUTPUT_WEIGHTS))
