"""Turns down a new input size that the operators' rules allow, but that gives the weights another meaning.

With twice the channels, a convolution is a valid grouped one; with twice the features, a fully connected layer sees
two rows. Whoever passes such an input has made a mistake, and would get numbers instead of an error.
"""

import math
from collections.abc import Sequence

from nnkiln.graph import Shape, Subgraph, Tensor
from nnkiln.ops import Node
from nnkiln.runtime.arguments import takes_any_rank


def check_resize(subgraph: Subgraph, inputs: Sequence[Tensor], nodes: Sequence[Node]) -> None:
    """Raise ModelError if `nodes` use their weights otherwise than in the file, unless that allows these inputs."""
    for node in nodes:
        if node.name not in ("CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED") or node.input(1).data is None:
            continue
        stored, now, weights = subgraph.tensors[node.operator.inputs[0]], node.input(0), node.input(1)
        before = stored.shape_signature or stored.shape
        if len(before) != now.rank or not before:
            continue
        flattens = node.name == "FULLY_CONNECTED" and before[-1] != weights.shape[-1]
        features = slice(1, None) if flattens else slice(-1, None)
        if -1 not in before[features] and math.prod(before[features]) != math.prod(now.shape[features]):
            if all(_is_foreseen(subgraph.tensors[n], t.shape) for n, t in zip(subgraph.inputs, inputs, strict=True)):
                return
            node.reject(f"its weights {weights} are for {list(before[features])} features, not those of {now}")


def _is_foreseen(tensor: Tensor, shape: Shape) -> bool:
    allowed = tensor.shape_signature or tensor.shape
    return takes_any_rank(tensor) or all(size in (-1, given) for size, given in zip(allowed, shape, strict=False))
