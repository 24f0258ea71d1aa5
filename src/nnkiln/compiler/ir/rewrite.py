"""Walking and rebuilding expressions."""

from collections.abc import Callable, Mapping

import numpy as np

from nnkiln.compiler.ir import expr, functions
from nnkiln.compiler.ir.buffers import Buffer
from nnkiln.compiler.ir.expr import Expr, Op
from nnkiln.compiler.ir.rescaling import unguarded_rescale
from nnkiln.graph import Array
from nnkiln.graph.sizes import is_symbolic, same


def walk(*roots: Expr) -> list[Expr]:
    """Each distinct node once, after its arguments."""
    nodes: list[Expr] = []
    seen: set[Expr] = set()
    path: list[Expr] = []
    unvisited = [iter(roots)]  # of the roots, and of the arguments of each node on the path
    while unvisited:
        for node in unvisited[-1]:
            if node not in seen:
                seen.add(node)
                if node.args:
                    path.append(node)
                    unvisited.append(iter(node.args))
                    break
                nodes.append(node)
        else:
            unvisited.pop()
            if path:
                nodes.append(path.pop())
    return nodes


def loads(*roots: Expr) -> list[Expr]:
    return [node for node in walk(*roots) if node.op is Op.LOAD]


def stride_along(offset: Expr, index: Expr) -> int | None:
    """How far `offset` moves when `index` grows by one; None if that is not always the same."""
    terms = offset.linear()[0]
    if any(term is not index and index in term.variables for term in terms):
        return None
    return terms.get(index, 0)


def steps_by_one(offset: Expr, index: Expr) -> bool:
    return same(stride_along(offset, index), 1)


def is_scattered(offset: Expr, index: Expr) -> bool:
    """Whether `index` moves `offset`, but not from each element to its neighbour."""
    stride = stride_along(offset, index)
    return not (same(stride, 0) or same(stride, 1))


def are_always_together(value: Expr, outer: Expr, inner: Expr) -> bool:
    """The two indices appear only as multiples of outer × the inner extent + inner."""
    for node in walk(value):
        if outer in node.args or inner in node.args:
            terms = node.linear()[0] if node.op is Op.LINEAR else {}
            if not terms or not same(terms.get(outer, 0), terms.get(inner, 0) * inner.extent):
                return False
    return value not in (outer, inner)


def constants_along(node: Expr, index: Expr) -> Array | None:
    """The values of `node` as `index` runs, if it loads a row of constants that nothing at run time chooses."""
    if node.op is not Op.LOAD or len(node.args) > 1 or node.attr.data is None:
        return None
    terms, first = node.args[0].linear()
    if list(terms) != [index] or is_symbolic(first, terms[index], index.extent):
        return None
    return np.asarray(node.attr.data[first + terms[index] * np.arange(index.extent)])


def rewrite(root: Expr, rule: Callable[[Expr], Expr | None]) -> Expr:
    """`root` rebuilt from the leaves up, each node replaced by what `rule` gives for it, if anything."""
    done: dict[Expr, Expr] = {}
    for node in walk(root):
        args = tuple(map(done.__getitem__, node.args))
        rebuilt = node if args == node.args else rebuild(node, args)
        replacement = rule(rebuilt)
        done[node] = rebuilt if replacement is None else replacement
    return done[root]


def rename_buffers(root: Expr, renamed: Mapping[Buffer, Buffer]) -> Expr:
    def rename(node: Expr) -> Expr | None:
        return functions.load(renamed[node.attr], *node.args) if node.op is Op.LOAD and node.attr in renamed else None

    return rewrite(root, rename)


def substitute(root: Expr, replacements: Mapping[Expr, Expr]) -> Expr:
    """`root` with each key, all at once, replaced by its value."""
    done: dict[Expr, Expr] = {}
    for node in walk(root):
        if node in replacements:
            done[node] = replacements[node]
        else:
            args = tuple(map(done.__getitem__, node.args))
            done[node] = node if args == node.args else rebuild(node, args)
    return done[root]


def rebuild(node: Expr, args: tuple[Expr, ...]) -> Expr:
    """`node` over other arguments, simplified afresh."""
    match node.op:
        case Op.LOAD:
            return functions.load(node.attr, *args)
        case Op.LINEAR:
            return expr.linear_sum(zip(args, node.attr[0], strict=True), node.attr[1], node.type)
        case Op.MUL:
            return expr.multiply(*args)
        case Op.FLOOR_DIV:
            return expr.floor_divide(*args)
        case Op.MOD:
            return expr.modulo(*args)
        case Op.MIN | Op.MAX:
            return functions.extremum(node.op, *args)
        case Op.AND | Op.OR | Op.XOR:
            return expr.bitwise(node.op, *args)
        case Op.SHL | Op.SHR:
            return expr.shift(node.op, *args)
        case Op.LT | Op.LE | Op.EQ:
            return expr.compare(node.op, *args)
        case Op.SELECT:
            return functions.select(*args, is_rare=bool(node.attr))
        case Op.CAST if node.attr is None:
            return args[0].cast(node.type)
        case Op.ABS:
            return abs(args[0])
        case Op.RESCALE:
            return unguarded_rescale(args[0], node.attr, args[1])
        case Op.REDUCE:
            return functions.reduction(node.attr[0], node.attr[1], args[0])
        case Op.REQUIRE:
            return functions.require(args[0], args[1], node.attr)
    return expr.make(node.op, node.type, args, node.attr, node.span)
