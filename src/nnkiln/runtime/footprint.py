"""Adds up the memory that a model needs, so that one which cannot fit is refused before any of it is taken."""

from collections.abc import Iterable, Iterator, Sequence

from nnkiln.graph import Model, Tensor, memory
from nnkiln.graph.model import reachable_from
from nnkiln.graph.sizes import sampled
from nnkiln.ops import Node, definition_of
from nnkiln.ops.effort import only_moves
from nnkiln.runtime.steps import Stage
from nnkiln.transform.specialize import Call

_TABLE_BYTES = 48  # for each index along an axis: scales of channels, positions of a resize, twiddles
_LAYERS = ("FULLY_CONNECTED", "BATCH_MATMUL", "CONV_2D", "DEPTHWISE_CONV_2D")  # whose tables are for channels alone


def check_decoding(model: Model, index: int) -> None:
    """Of the constants that a subgraph and its callees read."""
    graphs = (model.subgraphs[number] for number in reachable_from(model, index))
    read = {graph.tensors[n] for graph in graphs for op in graph.operators for n in op.inputs if n >= 0}
    memory.require(sum(tensor.bytes_to_decode for tensor in read), "the model's weights, once they are unpacked")


def check_compiling(nodes: Sequence[Node], copies: int = 1) -> None:
    from nnkiln.ops.formula import FORMULAS

    nodes = list(_with_callees(nodes))
    constants = {tensor for node in nodes for tensor in node.inputs if tensor is not None and tensor.data is not None}
    # An operator that only moves elements reads a constant where it lies.
    packed = {tensor for node in nodes if not only_moves(definition_of(node.name)) for tensor in node.inputs}
    tabled = (node for node in nodes if not (node.name in FORMULAS or only_moves(definition_of(node.name))))
    shapes = (t.shape[-1:] if node.name in _LAYERS else t.shape for node in tabled for t in node.outputs if t.size)
    longest = max((size for shape in shapes for size in sampled(shape)), default=0)
    weights = _bytes(constants & packed) + (copies - 1) * _bytes(constants)
    memory.require(weights + _TABLE_BYTES * longest, "the compiled model's weights and tables")


def check_first_run(stage: Stage, inputs: Iterable[Tensor] = ()) -> None:
    """`inputs` are those that are yet to be made."""
    regions = [step for step in stage.steps if not isinstance(step, Node)]
    states = {key: tensor for region in regions for key, tensor in region.states.items()}
    variables = [] if regions else [tensor for tensor in stage.walk.tensors if tensor.is_variable]
    parts = [
        stage.transient_bytes,
        (sum(r.executable.arena_bytes for r in regions if r.executable.backend_name != "opencl"), "arena"),
        (_bytes([*states.values(), *variables]), "state"),
        (_bytes(inputs), "inputs"),
    ]
    large = (f"{memory.amount(nbytes)} of {name}" for nbytes, name in sorted(parts, reverse=True) if nbytes >> 20)
    memory.require(sum(nbytes for nbytes, _ in parts), lambda: f"a run of this model ({', '.join(large)})")


def _bytes(tensors: Iterable[Tensor]) -> int:
    return sum(tensor.nbytes for tensor in tensors)


def _with_callees(nodes: Iterable[Node]) -> Iterator[Node]:
    for node in nodes:
        if isinstance(node, Call):
            yield from _with_callees(inner for body in node.bodies for inner in body.nodes)
        else:
            yield node
