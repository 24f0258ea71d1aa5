"""The reference back end: one operator at a time, by its NumPy definition."""

from collections.abc import MutableMapping
from dataclasses import replace

from nnkiln import ops
from nnkiln.graph import Array, ExecutionError, Fault, ModelError, OutOfMemory, Tensor
from nnkiln.ops.node import Host, Node

NAME = "reference"


def run_node(node: Node, values: MutableMapping[int, Array], host: Host) -> None:
    """Read the node's inputs from `values`, by tensor index, and add its outputs. Those are never views of state."""

    def argument(number: int, tensor: Tensor | None, known: Array | None) -> Array | None:
        if tensor is None or known is not None:
            return known
        return host.state.array((node.subgraph, number), tensor) if tensor.is_variable else values[number]

    arguments = tuple(map(argument, node.operator.inputs, node.inputs, node.values))
    try:
        results = ops.evaluate(replace(node, values=arguments, host=host))
    except ModelError as error:  # all that the rule had not seen before is this run's data
        raise Fault.of(error).error(ExecutionError) from None
    except OutOfMemory as error:
        raise node.fault(str(error)).error(OutOfMemory, str(error)) from None
    reads_state = any(tensor is not None and tensor.is_variable for tensor in node.inputs)
    for number, tensor, result in zip(node.operator.outputs, node.outputs, results, strict=True):
        if tensor.is_variable:
            store_variable(host, (node.subgraph, number), tensor, result)
        else:
            values[number] = result.copy() if reads_state else result


def store_variable(host: Host, key: tuple[int, int], tensor: Tensor, value: Array) -> None:
    variable = host.state.array(key, tensor)
    if variable.shape != value.shape:
        raise ExecutionError(
            f"the variable {tensor.name!r} has the shape {list(variable.shape)} and cannot take {list(value.shape)}"
        )
    variable[...] = value
