"""Operations that reshape, cut, join, pad and look up."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from nnkiln.nnapi.translation.scope import Call, Layout, translates
from nnkiln.transform.values import INTEGER, Value

_MIRROR_MODES = ("REFLECT", "SYMMETRIC")
_SPARSE_WITHOUT_OFFSETS, _DENSE, _SPARSE = 1, 2, 3


def at_least_vector(call: Call, x: Value) -> Value:
    """NNAPI has no tensor of rank 0: where the last axis goes, one of size 1 stays."""
    may_be_scalar = x.sizes is None and len(call.operation.outputs[0].type.dimensions) == 1
    return x.reshape(-1) if x.sizes == () or may_be_scalar else x


def _negative_axis(axes: Sequence[int]) -> str:
    return f"the axis {min(axes)} is negative" if min(axes) < 0 else ""


@translates("EXPAND_DIMS", "SLICE", "PAD")
def _same_as_builtin(call: Call) -> Value:
    return call[0].apply(call.name, *(call[at] for at in range(1, call.count)))


@translates("RESHAPE", "TILE")
def _with_size_list(call: Call) -> Value:
    """Android takes the sizes in a tensor of any rank."""
    sizes = call[1]
    return call[0].apply(call.name, sizes.reshape(-1) if len(sizes.sizes or ()) > 1 else sizes)


@translates("REVERSE")
def _reverse(call: Call) -> Value:
    call.check_values([1], lambda axes: _negative_axis(axes) if len(axes) == 1 else f"{axes} is not one axis")
    return call[0].apply("REVERSE_V2", call[1])


@translates("SQUEEZE")
def _squeeze(call: Call) -> Value:
    if call.optional(1):
        axes = call.array(1).tolist()
    else:
        axes = [axis for axis in range(call.rank(0)) if call.size(0, axis) == 1]
    return at_least_vector(call, call[0].apply("SQUEEZE", squeeze_dims=tuple(axes))) if axes else call[0]


@translates("TRANSPOSE")
def _transpose(call: Call) -> Value:
    if order := call.optional(1):
        call.check_values([1], _negative_axis)
        return call[0].apply("TRANSPOSE", order)
    call.require(call.rank(0) == 2, "only a matrix is transposed without a permutation")
    return call[0].apply("TRANSPOSE", [1, 0])


def _slice_problem(
    sizes: Sequence[int | None], *bounds: Sequence[int], begin_mask: int, end_mask: int, shrink_axis_mask: int
) -> str:
    """The builtin takes short lists, and shrinks an axis to its first element whatever the range."""
    if any(len(each) != len(sizes) for each in bounds):
        return f"the starts, ends and strides must each have {len(sizes)} element(s)"
    for axis, (size, start, end, stride) in enumerate(zip(sizes, *bounds, strict=True)):
        if not shrink_axis_mask >> axis & 1:
            continue
        if stride <= 0:
            return f"axis {axis} is shrunk, so its stride must be positive, not {stride}"
        span = slice(None if begin_mask >> axis & 1 else start, None if end_mask >> axis & 1 else end, stride)
        if size is not None and (count := len(range(size)[span])) != 1:
            return f"axis {axis} is shrunk, so its range must hold one element, not {count}"
    return ""


@translates("STRIDED_SLICE")
def _strided_slice(call: Call) -> Value:
    masks: dict[str, Any] = dict(zip(("begin_mask", "end_mask", "shrink_axis_mask"), call.integers(4, 3), strict=True))
    if sizes := call[0].sizes:
        call.check_values([1, 2, 3], partial(_slice_problem, sizes, **masks))
    return at_least_vector(call, call[0].apply("STRIDED_SLICE", call[1], call[2], call[3], **masks))


def _axis_from_the_front(call: Call, position: int) -> int:
    axis = call.integer(position)
    call.require(axis >= 0, _negative_axis([axis]))
    return axis


@translates("CONCATENATION")
def _concatenation(call: Call) -> Value:
    first, *others = (call[at].quantized(call.output()) for at in range(call.count - 1))
    return first.join(*others, axis=_axis_from_the_front(call, call.count - 1))


@translates("PACK")
def _pack(call: Call) -> Value:
    first, *others = (call[at] for at in range(1, call.count))
    return first.apply("PACK", *others, values_count=call.count - 1, axis=_axis_from_the_front(call, 0))


@translates("SPLIT")
def _split(call: Call) -> list[Value]:
    parts, outputs = call.integer(2), len(call.operation.outputs)
    call.require(parts == outputs, f"it has {outputs} output(s) for {parts} part(s)")
    return call[0].split(parts, call.integer(1))


@translates("PAD_V2")
def _pad_with(call: Call) -> Value:
    x, fill = call[0], call[2]
    return x.apply("PADV2", call[1], (fill.apply("CAST", like=x.tensor) if x.is_quantized else fill).reshape(1))


@translates("MIRROR_PAD")
def _mirror_pad(call: Call) -> Value:
    mode = call.integer(2)
    call.require(mode in (0, 1), f"the mode must be 0 or 1, not {mode}")
    return call[0].apply("MIRROR_PAD", call[1], mode=_MIRROR_MODES[mode])


@translates("CHANNEL_SHUFFLE")
def _channel_shuffle(call: Call) -> Value:
    groups, axis = call.positive(1, "the number of groups"), call.axis(0, call.integer(2))
    channels = call.size(0, axis)
    call.require(channels % groups == 0, f"{channels} channels do not divide into {groups} groups")
    return call[0].take(np.arange(channels).reshape(groups, -1).T.reshape(-1), axis)


@translates("DEPTH_TO_SPACE", "SPACE_TO_DEPTH")
def _depth_and_space(call: Call) -> Value:
    layout = Layout(call, 2)
    return layout.restored(layout.image().apply(call.name, block_size=call.positive(1, "the block size")))


@translates("SPACE_TO_BATCH_ND")
def _space_to_batch(call: Call) -> Value:
    layout = Layout(call, 3)
    return layout.restored(layout.image().apply(call.name, call[1], call[2]))


@translates("BATCH_TO_SPACE_ND")
def _batch_to_space(call: Call) -> Value:
    layout = Layout(call, 2)
    return layout.restored(layout.image().apply(call.name, call[1], [[0, 0], [0, 0]]))


@translates("FILL")
def _fill(call: Call) -> Value:
    return call[0].apply("FILL", call[1], like=call.output())


@translates("RANK")
def _rank(call: Call) -> Value:
    return call.builder.constant_value(call.rank(0))


@translates("GATHER")
def _gather(call: Call) -> Value:
    return call[0].take(call[2], call.integer(1))


@translates("EMBEDDING_LOOKUP")
def _embedding_lookup(call: Call) -> Value:
    call.require(len(call[1].sizes or ()) != 1, f"the table, {call.operation.inputs[1]}, must have rank 2 or more")
    return call[1].take(call[0])


@translates("HASHTABLE_LOOKUP")
def _hashtable_lookup(call: Call) -> list[Value]:
    return call.builder.emit(call.name, [call[0], call[1], call[2]], [call[2].tensor, call.output(1)])


@translates("LSH_PROJECTION")
def _lsh_projection(call: Call) -> Value:
    """The items are hashed as they are stored."""
    kind, items = call.integer(3), call.scope.value_of(call.operation.inputs[1])
    call.require(kind in (_SPARSE_WITHOUT_OFFSETS, _DENSE, _SPARSE), f"{kind} is no type of projection")
    inputs = [items, weights] if (weights := call.optional(2)) else [items]
    hashes = call[0].apply(call.name, *inputs, like=INTEGER, type="DENSE" if kind == _DENSE else "SPARSE")
    if kind != _SPARSE_WITHOUT_OFFSETS:
        return hashes
    return hashes - (np.arange(call.size(0, 0), dtype=np.int64) << call.size(0, 1)).astype(np.int32)


@translates("RANDOM_MULTINOMIAL")
def _multinomial(call: Call) -> Value:
    seeds, samples = call.array(2).tolist(), call.positive(1, "the number of samples")
    call.require(len(seeds) == 2, f"{call.operation.inputs[2]} must hold two seeds")
    return call[0].apply("MULTINOMIAL", samples, like=INTEGER, seed=seeds[0], seed2=seeds[1])
