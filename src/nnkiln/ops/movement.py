"""What the operators that only move elements share. They copy stored values, whatever the quantisation says."""

from collections.abc import Iterable

from nnkiln.graph import Array, DType, Shape, Tensor, ggml
from nnkiln.graph.limits import MAX_RANK
from nnkiln.graph.sizes import whole
from nnkiln.ops.formula import NARROW
from nnkiln.ops.node import Node

NUMBERS = (
    DType.FLOAT32, DType.FLOAT16, DType.BFLOAT16, DType.FLOAT64, DType.FLOAT8_E4M3FN, DType.FLOAT8_E5M2,
    DType.INT4, DType.UINT4, DType.INT8, DType.UINT8, DType.INT16, DType.UINT16, DType.INT32, DType.UINT32,
    DType.INT64, DType.UINT64, DType.BOOL, DType.COMPLEX64,
)  # fmt: skip
MOVABLE = (*NUMBERS, DType.STRING)
TABLES = (*MOVABLE, DType.INT2, *ggml.BLOCKS)
INDICES = (DType.INT32, DType.INT64, DType.INT16)


def moved(node: Node, position: int = 0) -> Tensor:
    """The input whose elements go to the outputs, which must be of its type."""
    source = node.input(position)
    for output in node.outputs:
        node.require_type(output, source.dtype)
    return source


def moved_unscaled(node: Node, position: int = 0) -> Tensor:
    """`moved`, for the operators that in LiteRT also insist on the same quantisation."""
    source = moved(node, position)
    for output in node.outputs if source.dtype in NARROW else ():
        same = (source.scale, source.zero_point) == (output.scale, output.zero_point)
        node.require(same, f"{source} and {output} must have the same quantisation")
    return source


def row_types(table: Tensor) -> list[DType]:
    """The types in which rows of a table come as they are: its own, or the one that it unpacks to."""
    return list(dict.fromkeys([table.dtype, DType.of(table.dtype.numpy)]))


def index_vector(node: Node, position: int, length: int | None = None) -> Tensor:
    """An input that is a list of integers, whose values may come later."""
    tensor = node.input(position)
    node.require_type(tensor, *INDICES)
    node.require_rank(tensor, 1)
    node.require(length in (None, tensor.size), f"{tensor} must have {length} element(s)")
    return tensor


def integers(node: Node, position: int, length: int | None = None) -> list[int]:
    """The values of a list of integers that the output's shape depends on."""
    index_vector(node, position, length)
    return list(map(whole, node.value(position)))


def single(node: Node, position: int, *dtypes: DType) -> Tensor:
    """An input of one element, of any rank."""
    tensor = node.input(position)
    node.require_type(tensor, *dtypes)
    node.require(tensor.size == 1, f"{tensor} must have one element")
    return tensor


def integer(node: Node, position: int) -> int:
    """The value of one integer that the output's shape depends on."""
    single(node, position, *INDICES)
    return whole(node.value(position).item())


def shape_from(node: Node, position: int) -> Shape:
    """The shape that an input spells out."""
    node.require(index_vector(node, position).size <= MAX_RANK, f"a tensor has at most {MAX_RANK} axes")
    sizes = integers(node, position)
    node.require(all(size >= 0 for size in sizes), f"the shape {sizes} has a negative size")
    return tuple(sizes)


def with_size(shape: Shape, axis: int, *sizes: int) -> Shape:
    """`shape` with `sizes`, which may be several or none, in place of that of `axis`."""
    return (*shape[:axis], *sizes, *shape[axis + 1 :])


def box(starts: Iterable[int], shape: Shape) -> tuple[slice, ...]:
    """The NumPy index of the box of this shape that begins at `starts`."""
    return tuple(slice(start, start + size) for start, size in zip(starts, shape, strict=True))


def check_indices(node: Node, indices: Array, extent: int) -> None:
    """Fail the run unless each of `indices` is in [0, extent)."""
    if indices.size and not 0 <= int(indices.min()) <= int(indices.max()) < extent:
        wrong = indices.min() if indices.min() < 0 else indices.max()
        node.fail(f"the index {wrong} is out of range for an axis of {extent}")


def stored_zero(tensor: Tensor) -> int:
    """What is stored for a real zero."""
    return tensor.zero_point if tensor.dtype in NARROW else 0


def require_zero(node: Node) -> None:
    """The output's zero point, which it is filled with, is a value of its type."""
    if zero := stored_zero(node.output):
        least, greatest = node.output.dtype.limits
        node.require(least <= zero <= greatest, f"{node.output} cannot hold its zero point")


def zero_element(tensor: Tensor) -> int | bytes:
    return b"" if tensor.dtype is DType.STRING else stored_zero(tensor)
