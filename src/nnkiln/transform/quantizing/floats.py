"""Puts a float model in the form that quantises best. It computes what it did."""

from dataclasses import replace

import numpy as np

from nnkiln.graph import DType, Model, Operator
from nnkiln.ops.families.transposed_convolution import WITH_BIAS, transposed
from nnkiln.ops.windows import slide
from nnkiln.transform.quantizing.editing import Links, rewritten, written
from nnkiln.transform.rewriting import Changed, Replacement, Site, rewrite
from nnkiln.transform.values import is_static

_ON_WEIGHTS = ("DEQUANTIZE", "DENSIFY", "CAST", "RESHAPE", "TRANSPOSE")
_WITH_ACTIVATION = ("CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED", "ADD", "SUB", "MUL")
_CLAMPS = ("RELU", "RELU6")


def with_builtins(model: Model) -> Model:
    return rewrite(model, _transposed_convolution, None)[0]


def prepared(model: Model, for_integers: bool) -> Model:
    """With weights as plain float32 constants. `for_integers`, it also has fewer tensors to round."""
    for rule in (_folded, *((_fused, _global_average) if for_integers else ())):
        model = rewrite(model, rule, [Links(graph) for graph in model.subgraphs])[0]
    return model


def _folded(site: Site[list[Links]]) -> Replacement:
    is_on_weights = site.name in _ON_WEIGHTS and site[0].dtype in (DType.FLOAT16, DType.FLOAT32) and not site.is_last
    if is_on_weights and all(x.tensor.data is not None and not x.tensor.is_variable for x in site.given):
        return site.again(site.inputs)
    return None


def _fused(site: Site[list[Links]]) -> Replacement:
    if site.name in _CLAMPS and site.latest(0) != site[0]:
        return site.latest(0)
    if site.name not in _WITH_ACTIVATION or site.options["fused_activation_function"] != "NONE":
        return None
    reader = site.goal[site.subgraph].sole_reader(site.operator.outputs[0])
    if reader is None or reader.name not in _CLAMPS or site.output.dtype is not DType.FLOAT32:
        return None
    return Changed(*rewritten(site, site.inputs, fused_activation_function=reader.name), *rewritten(site, site.inputs))


def _global_average(site: Site[list[Links]]) -> Replacement:
    """A pool must keep its input's scale, which is far too coarse for the average of a whole picture."""
    if site.name != "AVERAGE_POOL_2D" or site.options["fused_activation_function"] != "NONE":
        return None
    window, sizes = (site.options["filter_height"], site.options["filter_width"]), site[0].sizes or ()
    if site.output.dtype is not DType.FLOAT32 or sizes[1:3] != window or site.output.shape[1:3] != (1, 1):
        return None
    mean = Operator("MEAN", (), (), {"keep_dims": True})
    return written(site.builder, mean, [site[0], site.builder.constant_value([1, 2])], site.outputs)


def _transposed_convolution(site: Site[None]) -> Replacement:
    """LiteRT's own kernels lack MediaPipe's."""
    if site.name != WITH_BIAS or not is_static(site[0].tensor):
        return None
    rows, columns = window = transposed(site.node).window
    for padding in ("SAME", "VALID"):
        if all(slide(site.node, padding, axis.pixels, axis.taps, axis.stride) == axis for axis in window):
            shape = site[0].tensor.shape[0], rows.pixels, columns.pixels, site[1].tensor.shape[0]
            options = {"padding": padding, "stride_h": rows.stride, "stride_w": columns.stride}
            inputs = [site.builder.constant_value(np.array(shape)), site[1], site[0], site[2]]
            operator = Operator("TRANSPOSE_CONV", (), (), options)
            return written(site.builder, operator, inputs, [replace(site.output, shape=shape)])
    return None
