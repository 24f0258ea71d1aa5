"""Arithmetic, comparisons, activations and conversions."""

from nnkiln.graph import DType, Tensor
from nnkiln.nnapi.translation.scope import Call, translates
from nnkiln.nnapi.validation import product_scale_problem
from nnkiln.transform.values import BOOLEAN, Value, element, is_static


def fixed_range(x: Value, signed: bool) -> Tensor:
    """The type of a result that lies between 0 and 1, or between −1 and 1."""
    if not x.is_quantized:
        return x.tensor
    return element(x.dtype, 1 / 128 if signed else 1 / 256, x.dtype.limits[0] + (128 if signed else 0))


def activated(x: Value, activation: str) -> Value:
    return x if activation == "NONE" else x.apply(activation)


@translates("ADD", "SUB", "MUL", "DIV")
def _arithmetic(call: Call) -> Value:
    a, b, activation = call[0], call[1], call.activation(2)
    if call.name == "MUL" and a.is_quantized and (problem := product_scale_problem(call.operation)):
        call.reject(problem)
    if a.dtype is DType.INT32:
        call.require(activation == "NONE", "on TENSOR_INT32 the activation must be FUSED_NONE")
        if call.name == "DIV":  # dividing by zero may give anything, but must not fail
            return a.apply("FLOOR_DIV", b.where(b.compare("NOT_EQUAL", 0), 1))
    return a.apply(call.name, b, like=call.output(), fused_activation_function=activation)


@translates("POW", "PRELU", "LOGICAL_AND", "LOGICAL_OR")
def _binary(call: Call) -> Value:
    return call[0].apply(call.name, call[1], like=call.output())


@translates("MAXIMUM", "MINIMUM")
def _extremum(call: Call) -> Value:
    return call[0].quantized(call.output()).apply(call.name, call[1].quantized(call.output()))


@translates("SELECT")
def _select(call: Call) -> Value:
    """SELECT itself would give single elements whatever shape its output was declared with."""
    shapes = {call[at].sizes for at in range(3) if is_static(call[at].tensor)}
    call.require(len(shapes) <= 1, "its three inputs must have one shape")
    return call[0].apply("SELECT_V2", *(call[at].quantized(call.output()) for at in (1, 2)), like=call.output())


@translates("EQUAL", "NOT_EQUAL", "LESS", "LESS_EQUAL", "GREATER", "GREATER_EQUAL")
def _comparison(call: Call) -> Value:
    a, b = (x.cast(DType.INT32) if x.dtype is DType.BOOL else x.real() for x in (call[0], call[1]))
    return a.apply(call.name, b, like=BOOLEAN)


@translates("ABS", "NEG", "EXP", "LOG", "SIN", "SQRT", "RSQRT", "FLOOR", "LOGICAL_NOT")
def _function(call: Call) -> Value:
    return call[0].real().apply(call.name)


@translates("RELU", "RELU1", "RELU6")
def _relu(call: Call) -> Value:
    return call[0].apply("RELU_N1_TO_1" if call.name == "RELU1" else call.name)


@translates("HARD_SWISH")
def _hard_swish(call: Call) -> Value:
    x, output = call[0], call.output()
    if x.tensor.scale >= 128 * output.scale:  # past the quantised builtin's range
        return x.real().apply("HARD_SWISH")
    return x.apply("HARD_SWISH", like=output)


@translates("LOGISTIC", "TANH")
def _sigmoid(call: Call) -> Value:
    x = call[0]
    return x.apply(call.name, like=fixed_range(x, signed=call.name == "TANH"))


@translates("ELU")
def _elu(call: Call) -> Value:
    x, alpha = call[0], call[1]
    y = x.apply("ELU")
    return y if alpha.tensor.value == 1 else y.maximum(0) + y.minimum(0) * alpha


@translates("QUANTIZE", "DEQUANTIZE")
def _requantize(call: Call) -> Value:
    return call[0].real()


@translates("CAST")
def _cast(call: Call) -> Value:
    x, output = call[0], call.output()
    if x.dtype is output.dtype:
        return x if x.tensor.quantization == output.quantization else x.apply("CAST", like=output)
    if output.dtype is DType.UINT8:
        x = x.cast(DType.FLOAT32).clamp(*output.dtype.limits)
    return x.apply("CAST", like=output)
