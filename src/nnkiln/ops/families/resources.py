"""Resource variables and hash tables. A resource tensor holds a handle: the key of the resource in the state."""

from typing import Any

import numpy as np

from nnkiln.graph import Array, DType
from nnkiln.ops.node import Node
from nnkiln.ops.registry import Shapes, define

_RESOURCE = [DType.RESOURCE]
_TABLE_NOTE = "int64 keys with string values, or the reverse"


def _handle_shapes(node: Node) -> Shapes:
    node.require_type(node.output, DType.RESOURCE)
    return [(1,) if node.output.rank else ()]


def _check_handle(node: Node) -> None:
    node.require(node.input(0).size == 1, f"{node.input(0)} must be one handle")


@define("VAR_HANDLE", _handle_shapes, types=[], inputs=0, defaults={"container": "", "shared_name": ""})
def _var_handle(node: Node) -> Array:
    """A variable is known by its name throughout the model, and its handle is the place of that name."""
    handles = (op for subgraph in node.subgraphs for op in subgraph.operators if op.name == "VAR_HANDLE")
    names = [(op.options.get("container", ""), op.options.get("shared_name", "")) for op in handles]
    return np.full(node.output.shape, names.index((node.options["container"], node.options["shared_name"])))


def _read_shapes(node: Node) -> Shapes:
    _check_handle(node)
    return [None]


@define("READ_VARIABLE", _read_shapes, types=_RESOURCE, pure=False, note="variables of any type")
def _read_variable(node: Node, handle: Array) -> Array:
    value = node.state.snapshot(handle.item())
    if value is None:
        node.fail("its variable has not been assigned yet")
    if value.dtype != node.output.dtype.numpy:
        node.fail(f"its variable holds {value.dtype}, not {node.output.dtype}")
    return value


def _update_shapes(node: Node) -> Shapes:
    _check_handle(node)
    node.input(1)
    return []


@define("ASSIGN_VARIABLE", _update_shapes, types=_RESOURCE, inputs=2, pure=False, note="variables of any type")
def _assign_variable(node: Node, handle: Array, value: Array) -> list[Array]:
    node.state.assign(handle.item(), value)
    return []


@define("HASHTABLE", _handle_shapes, types=[], inputs=0, defaults={"table_id": 0}, note=_TABLE_NOTE)
def _hashtable(node: Node) -> Array:
    return np.full(node.output.shape, node.options["table_id"])


def _check_table_types(node: Node, keys: DType, values: DType) -> None:
    _check_handle(node)
    if {keys, values} != {DType.INT64, DType.STRING}:
        node.refuse(f"a table has {_TABLE_NOTE}, not {keys} keys with {values} values")


def _import_shapes(node: Node) -> Shapes:
    keys, values = node.input(1), node.input(2)
    _check_table_types(node, keys.dtype, values.dtype)
    node.require(keys.shape == values.shape, f"{keys} and {values} must have one shape")
    return []


@define("HASHTABLE_IMPORT", _import_shapes, types=_RESOURCE, inputs=3, pure=False, note=_TABLE_NOTE)
def _import(node: Node, handle: Array, keys: Array, values: Array) -> list[Array]:
    """Only the first import counts, and the first value of a key."""
    if handle.item() not in node.state.tables:
        pairs = zip(keys.ravel()[::-1].tolist(), values.ravel()[::-1].tolist(), strict=True)
        node.state.tables[handle.item()] = dict(pairs)
    return []


def _find_shapes(node: Node) -> Shapes:
    keys, default = node.input(1), node.input(2)
    _check_table_types(node, keys.dtype, default.dtype)
    node.require(default.size, f"{default} must hold the value of a missing key")
    node.require(len(node.outputs) == 1, "it must have one output")
    node.require_type(node.output, default.dtype)
    return [keys.shape]


@define("HASHTABLE_FIND", _find_shapes, types=_RESOURCE, inputs=3, pure=False, note=_TABLE_NOTE)
def _find(node: Node, handle: Array, keys: Array, default: Array) -> Array:
    table: dict[Any, Any] | None = node.state.tables.get(handle.item())
    if table is None:
        node.fail("its table has not been filled yet")
    if table and isinstance(next(iter(table)), bytes) != keys.dtype.hasobject:
        node.fail(f"its table's keys are not {node.input(1).dtype}")
    found = [table.get(key, default.item(0)) for key in keys.ravel().tolist()]
    return np.array(found, default.dtype).reshape(keys.shape)


def _size_shapes(node: Node) -> Shapes:
    _check_handle(node)
    node.require([tensor.dtype for tensor in node.outputs] == [DType.INT64], "it must have one int64 output")
    return [(1,)]


@define("HASHTABLE_SIZE", _size_shapes, types=_RESOURCE, pure=False)
def _size(node: Node, handle: Array) -> Array:
    return np.array([len(node.state.tables.get(handle.item(), ()))])
