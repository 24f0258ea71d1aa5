"""Keeps an operator's reference within the time that its run has."""

from collections.abc import Callable

import numpy as np

from nnkiln.graph import Array
from nnkiln.graph.deadlines import aside, is_timed
from nnkiln.ops.node import Node

# Over more elements than this, one call of NumPy may keep Ctrl-C waiting; and a loop in Python, a timeout.
_LONG_CALL, _LONG_LOOP = 1 << 21, 1 << 12


def within_limits(node: Node, compute: Callable[[], list[Array]], is_pure: bool) -> list[Array]:
    elements = sum(tensor.size for tensor in (*node.inputs, *node.outputs) if tensor is not None)
    if elements < (_LONG_LOOP if is_timed() else _LONG_CALL):
        return compute()
    return aside(compute, is_abrupt=True, must_end=not is_pure or any(map(_is_borrowed, node.values)))


def _is_borrowed(array: object) -> bool:
    """Whether its memory may be freed while it lives, as an NNAPI client's may."""
    while isinstance(array, np.ndarray):
        array = array.base
    return not (array is None or isinstance(array, bytes))
