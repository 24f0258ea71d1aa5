"""Reductions, and the operations that normalise along an axis."""

from collections.abc import Callable

from nnkiln.graph import DType
from nnkiln.nnapi.operands import Lifetime
from nnkiln.nnapi.translation.elementwise import fixed_range
from nnkiln.nnapi.translation.movement import at_least_vector
from nnkiln.nnapi.translation.scope import Call, Layout, require_quantization, translates
from nnkiln.transform.values import INTEGER, Value


@translates("MEAN", "REDUCE_SUM", "REDUCE_PROD", "REDUCE_MAX", "REDUCE_MIN", "REDUCE_ALL", "REDUCE_ANY")
def _reduce(call: Call) -> Value:
    name = "SUM" if call.name == "REDUCE_SUM" else call.name
    is_rescaled = name == "MEAN" and call.operation.outputs[0].lifetime is Lifetime.TEMPORARY  # so that it rounds once
    like = call.output() if is_rescaled else None
    return at_least_vector(call, call[0].apply(name, call[1], like=like, keep_dims=call.integer(2) > 0))


@translates("ARGMAX", "ARGMIN")
def _position_of_extremum(call: Call) -> Value:
    name = call.name.replace("ARG", "ARG_")
    return at_least_vector(call, call[0].apply(name, call[1], like=INTEGER, output_type=DType.INT32))


@translates("TOPK_V2")
def _top_k(call: Call) -> list[Value]:
    x = call[0]
    return call.builder.emit("TOPK_V2", [x, call.positive(1, "k")], [x.tensor, INTEGER])


def _along(call: Call, position: int, function: Callable[[Value], Value]) -> Value:
    """`function`, which works on the last axis, along the axis that the input at `position` names."""
    axis = call.integer(position, default=-1)
    if axis == -1:
        return function(call[0])
    axis, order = call.axis(0, axis), list(range(call.rank(0)))
    order[axis], order[-1] = order[-1], axis
    return function(call[0].transpose(*order)).transpose(*order)


@translates("SOFTMAX")
def _softmax(call: Call) -> Value:
    beta, like = call.positive(1, "beta"), fixed_range(call[0], signed=False)
    require_quantization(call.operation.outputs[0], like)
    return _along(call, 2, lambda x: x.apply("SOFTMAX", like=like, beta=beta))


@translates("LOG_SOFTMAX")
def _log_softmax(call: Call) -> Value:
    beta = call.real(1)
    # With the maximum taken off first, large inputs lose no precision to the scaling.
    return _along(
        call, 2, lambda x: (x if beta == 1 else (x - x.reduce("REDUCE_MAX", -1, keep=True)) * beta).apply("LOG_SOFTMAX")
    )


@translates("L2_NORMALIZATION")
def _l2_normalization(call: Call) -> Value:
    return _along(call, 1, lambda x: x.apply("L2_NORMALIZATION", like=fixed_range(x, signed=True)))


@translates("LOCAL_RESPONSE_NORMALIZATION")
def _local_response_normalization(call: Call) -> Value:
    radius, bias, alpha, beta = call.integer(1), call.real(2), call.real(3), call.real(4)

    def normalize(x: Value) -> Value:
        missing = 4 - call.rank(0)  # the builtin takes images only
        for _ in range(missing):
            x = x.apply("EXPAND_DIMS", 0)
        y = x.apply("LOCAL_RESPONSE_NORMALIZATION", radius=radius, bias=bias, alpha=alpha, beta=beta)
        return y.apply("SQUEEZE", squeeze_dims=tuple(range(missing))) if missing > 0 else y

    return _along(call, 5, normalize)


@translates("INSTANCE_NORMALIZATION")
def _instance_normalization(call: Call) -> Value:
    layout, gamma, beta, epsilon = Layout(call, 4), call[1], call[2], call[3]
    x = layout.image()
    centred = x - x.reduce("MEAN", 1, 2, keep=True)
    variance = (centred * centred).reduce("MEAN", 1, 2, keep=True)
    return layout.restored(centred * (gamma / (variance + epsilon).apply("SQRT")) + beta)
