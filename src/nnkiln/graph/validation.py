"""Checks that a model is a well-formed graph, whatever its operators mean. All later layers count on this."""

import math
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress

from nnkiln.graph import encoding, ggml, mapping
from nnkiln.graph.dtypes import MX_TYPES
from nnkiln.graph.errors import Error, ModelError
from nnkiln.graph.limits import MAX_OPERATORS, MAX_RANK, MAX_SUBGRAPH_NESTING, MAX_TENSOR_BYTES
from nnkiln.graph.model import OMITTED, Model, Operator, Subgraph
from nnkiln.graph.tensor import Quantization, Tensor


def validate(model: Model) -> None:
    """Raise ModelError at the first contradiction in `model`. A signature is checked when it is asked for."""
    check_counts(model.subgraphs)
    for number, subgraph in enumerate(model.subgraphs):
        try:
            for index, tensor in enumerate(subgraph.tensors):
                check_tensor(tensor, index)
            check_data_flow(subgraph)
        except ModelError as error:
            raise within_subgraph(number, error) from None
    if broken := with_bad_calls(model.subgraphs, {}):
        raise broken[min(broken)]


def within_subgraph(number: int, error: Error) -> Error:
    return type(error)(f"subgraph {number}, {error}" if number else str(error))


def check_counts(subgraphs: Sequence[Subgraph]) -> None:
    if not subgraphs:
        raise ModelError("the model has no subgraph")
    if (count := sum(len(subgraph.operators) for subgraph in subgraphs)) > MAX_OPERATORS:
        raise ModelError(f"it has {count:,} operators, which is past the limit of {MAX_OPERATORS:,}")


def check_tensor(tensor: Tensor, index: int) -> None:
    try:
        check_shape(tensor)
        if tensor.block_axis is not None or tensor.dtype in MX_TYPES:
            _check_mx(tensor)
        if tensor.quantization is not None:
            _check_quantization(tensor, tensor.quantization)
        if tensor.data is not None:
            stored_shape = tensor.shape
            if tensor.sparsity is not None:
                if not tensor.dtype.bits or tensor.dtype in ggml.BLOCKS:
                    raise ModelError("its type cannot be sparse")
                stored_shape = (tensor.sparsity.count(tensor.shape),)
            if mapping.LOST:
                mapping.check_files([tensor.data])
            encoding.check(tensor.data, tensor.dtype, stored_shape)
    except ModelError as error:
        raise ModelError(f"tensor {index} {tensor!s:.300}: {error}") from None


def check_shape(tensor: Tensor) -> None:
    shape, signature = tensor.shape, tensor.shape_signature
    if len(shape) > MAX_RANK:
        raise ModelError(f"its rank is past the limit of {MAX_RANK}")
    if shape and min(shape) < 0:
        raise ModelError("a size is negative")
    # Zeros are left out: an empty tensor's other sizes still become strides, and other tensors' sizes.
    if math.prod(filter(None, shape)) * tensor.dtype.numpy.itemsize > MAX_TENSOR_BYTES:
        raise ModelError(f"its size is past the limit of {MAX_TENSOR_BYTES >> 30} GiB")
    if signature is not None and (len(signature) != len(shape) or min(signature, default=0) < -1):
        raise ModelError(f"its shape signature {list(signature[:MAX_RANK])} does not fit its shape")


def _check_mx(tensor: Tensor) -> None:
    if tensor.block_axis is None or tensor.dtype not in MX_TYPES:
        raise ModelError("an MX type and the axis of its blocks go together")
    if tensor.data is not None or tensor.is_variable:
        raise ModelError("Circle has MX types for activations only, and defines no stored form of them")


def _check_quantization(tensor: Tensor, quantization: Quantization) -> None:
    count, axis, block_size = quantization.scales.size, quantization.axis, quantization.block_size
    if count == 0 or quantization.zero_points.size != count:
        raise ModelError(f"it has {count} scale(s) and {quantization.zero_points.size} zero point(s)")
    if block_size:
        if block_size < 0 or not tensor.shape or tensor.shape[-1] % block_size:
            raise ModelError(f"quantisation blocks of {block_size} do not divide its last axis")
        if count != tensor.size // block_size:
            raise ModelError(f"it has {count} scale(s) for {tensor.size // block_size} block(s)")
    elif count > 1:
        if not 0 <= axis < tensor.rank:
            raise ModelError(f"it is quantised along axis {axis}, which it lacks")
        if count != tensor.shape[axis]:
            raise ModelError(f"it has {count} scales for the {tensor.shape[axis]} channel(s) of axis {axis}")


def check_data_flow(subgraph: Subgraph) -> None:
    """Each tensor gets its value once, and before it is read. That also rules out cycles."""
    tensors = subgraph.tensors
    ready = {index for index, tensor in enumerate(tensors) if tensor.data is not None or tensor.is_variable}

    def check_range(numbers: Iterable[int]) -> None:
        for number in numbers:
            if not 0 <= number < len(tensors):
                raise ModelError(f"there is no tensor {number}, only {len(tensors)} in all")

    def read(numbers: Iterable[int]) -> None:
        for number in numbers:
            if number not in ready:
                check_range([number])
                raise ModelError(f"tensor {number} {tensors[number]} is read before anything gives it a value")

    def write(numbers: tuple[int, ...]) -> None:
        check_range(numbers)
        for number in numbers:
            if number in ready and not tensors[number].is_variable:
                raise ModelError(f"tensor {number} {tensors[number]} already has a value")
            ready.add(number)

    place: str | tuple[int, Operator] = "the inputs"
    try:
        write(subgraph.inputs)
        for place in enumerate(subgraph.operators):
            operator = place[1]
            read([number for number in operator.inputs if number != OMITTED])
            write(operator.outputs)
            check_range(operator.intermediates)
        place = "the outputs"
        read(subgraph.outputs)
    except ModelError as error:
        where = place if isinstance(place, str) else f"{place[1].name} (operator {place[0]})"
        raise ModelError(f"{where}: {error}") from None


def with_bad_calls(subgraphs: Sequence[Subgraph], known: Mapping[int, Error]) -> dict[int, Error]:
    """The `known` broken subgraphs, and those that call one, or call without end or past a limit."""
    broken, depths = dict(known), dict[int, int]()
    sizes: dict[int, int] = {}  # a few subgraphs that each call the next one twice would unfold without bound

    def depth(number: int, callers: tuple[int, ...]) -> int:
        if number in broken:
            raise broken[number].with_traceback(None)
        if number in callers:
            cycle = (*callers[callers.index(number) :], number)
            raise ModelError(f"subgraphs call each other without end: {' -> '.join(map(str, cycle))}")
        if len(callers) + depths.get(number, 0) > MAX_SUBGRAPH_NESTING:
            raise ModelError(f"subgraphs are nested past the limit of {MAX_SUBGRAPH_NESTING}")
        if number not in depths:
            try:
                measure(number, (*callers, number))
            except Error as error:
                broken[number] = error
                raise
        return depths[number]

    def measure(number: int, path: tuple[int, ...]) -> None:
        deepest, size = 0, len(subgraphs[number].operators)
        for index, operator in enumerate(subgraphs[number].operators):
            for called in operator.called_subgraphs:
                if not 0 <= called < len(subgraphs):
                    raise ModelError(f"{operator.name} (operator {index}) calls subgraph {called}, which is missing")
                deepest = max(deepest, 1 + depth(called, path))
                size += sizes[called]
        if size > MAX_OPERATORS:
            raise ModelError(f"subgraph {number} and its calls unfold past the limit of {MAX_OPERATORS:,} operators")
        depths[number], sizes[number] = deepest, size

    for number in range(len(subgraphs)):
        with suppress(Error):
            depth(number, ())
    return {number: error.with_traceback(None) for number, error in broken.items()}
