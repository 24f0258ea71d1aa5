"""Writes an operator with integer activations, as TFLite's quantisation specification has it."""

from dataclasses import replace

import numpy as np

from nnkiln.graph import Array, DType, Quantization, Tensor
from nnkiln.transform.quantizing import rounding, weights
from nnkiln.transform.quantizing.editing import added, converted, retyped, rewritten
from nnkiln.transform.quantizing.kinds import fixed_output
from nnkiln.transform.quantizing.ranges import codes_of, covering
from nnkiln.transform.quantizing.study import Study
from nnkiln.transform.rewriting import Site
from nnkiln.transform.values import Value, element

_CELL_SCALE = 2.0**-11  # an LSTM's cells reach ±16, and converters clip them at 10


def float_bias(site: Site[None], values: Array) -> Tensor:
    return Tensor(f"{site.output.name}/bias", DType.FLOAT32, ()).with_value(values)


def with_weights(site: Site[None], bias_at: int, stored: Tensor, bias: Tensor) -> list[Value | None]:
    return [site[0], added(site.builder, stored), *site.inputs[2:bias_at], added(site.builder, bias)]


def _integer_bias(like: Tensor, values: Array, scales: Array, dtype: DType) -> Tensor:
    codes = np.clip(
        np.rint(values.astype(np.float64) / scales), -(2.0 ** (dtype.bits - 1)), 2.0 ** min(dtype.bits - 1, 53) - 1
    )
    return retyped(like, dtype, Quantization.of(scales)).with_value(codes)


class OnIntegers:
    """Writes one operator with activations of `dtype`."""

    def __init__(self, site: Site[None], study: Study, dtype: DType) -> None:
        self._site, self._study, self._dtype = site, study, dtype
        self._op = study.graph.operators[site.index]  # with the numbers that the study knows

    def input(self, position: int, wanted: Quantization | None = None) -> Value:
        """In the scale that it has, unless another is `wanted`."""
        site, dtype = self._site, self._dtype
        x, latest = site[position], site.latest(position)
        if (value := x.tensor.value) is not None:
            if site.name == "PRELU" and position:  # LiteRT reads the slopes as int8, whatever the input's type
                dtype = DType.INT8
            low, high = float(value.min(initial=0)), float(value.max(initial=0))
            is_symmetric = site.name == "BATCH_MATMUL" or dtype is not self._dtype
            reach = Quantization.of(max(-low, high) / dtype.limits[1] or 1)
            quantization = wanted or (reach if is_symmetric else covering(low, high, dtype))
            return added(
                site.builder, retyped(x.tensor, dtype, quantization).with_value(codes_of(value, dtype, quantization))
            )
        if latest.dtype is dtype and wanted in (None, latest.tensor.quantization):
            return latest
        quantization = wanted or self._study.quantization(self._op.inputs[position], dtype)
        if {latest.dtype, dtype} == {DType.UINT8, DType.INT16}:  # LiteRT has no kernel between the two
            latest = x
        for op in site.builder.operators:  # another reader may have converted it
            if op.name == "QUANTIZE" and op.inputs == (latest.index,):
                known = Value(site.builder, op.outputs[0])
                if (known.dtype, known.tensor.quantization) == (dtype, quantization):
                    return known
        return converted(latest, dtype, quantization)

    def _inputs(self, wanted: Quantization | None = None) -> list[Value | None]:
        given = enumerate(self._site.inputs)
        return [self.input(at, wanted) if x and x.dtype is DType.FLOAT32 else x for at, x in given]

    def _outputs(self, wanted: Quantization | None = None) -> list[Tensor]:
        return [
            retyped(y, self._dtype, wanted or self._study.quantization(number, self._dtype))
            if y.dtype is DType.FLOAT32
            else y
            for number, y in zip(self._op.outputs, self._site.outputs, strict=True)
        ]

    def computing(self) -> list[Value]:
        site = self._site
        options = {"pot_scale_int16": False} if self._dtype is DType.INT16 and site.name in ("ADD", "SUB") else {}
        return rewritten(site, self._inputs(), self._outputs(fixed_output(site.name, self._dtype)), **options)

    def moving(self) -> list[Value]:
        site = self._site
        data = [site.latest(at).tensor for at, x in enumerate(site.inputs) if x and x.dtype is DType.FLOAT32]
        agree = all((x.dtype, x.quantization) == (self._dtype, data[0].quantization) for x in data)
        shared = data[0].quantization if agree else self._study.quantization(self._op.outputs[0], self._dtype)
        return rewritten(site, self._inputs(shared), self._outputs(shared))

    def layer(self, x: Value, rounded: weights.Rounded) -> list[Value]:
        site, layer, is_wide = self._site, self._study.layers[self._site.index], self._dtype is DType.INT16
        assert rounded.weights.quantization
        scales = np.float32(x.tensor.scale) * rounded.weights.quantization.scales
        bias = _integer_bias(
            float_bias(site, rounded.bias), rounded.bias, scales, DType.INT64 if is_wide else DType.INT32
        )
        inputs = with_weights(site, layer.bias_at, rounded.weights, bias)
        inputs[layer.data_at] = x
        return rewritten(
            site, inputs, self._outputs(), fused_activation_function=site.options["fused_activation_function"]
        )

    def lstm(self) -> list[Value]:
        """TFLite's 8x8_16 form: one scale for each matrix, and the output's for the hidden state."""
        site, study, builder = self._site, self._study, self._site.builder
        x, (output,) = self.input(0), self._outputs()
        inputs, seen = [x, *site.inputs[1:]], study.observed
        for gate in range(4):
            bias = weights.real(site[12 + gate].tensor)
            for at, form, number in ((5 + gate, output, self._op.outputs[0]), (1 + gate, x.tensor, self._op.inputs[0])):
                exact, rows = weights.real(site[at].tensor)[None], seen[number].rows[None]
                scale = rounding.scales_for(exact.reshape(1, 1, -1), DType.INT8)
                codes = rounding.compensated(exact, scale, DType.INT8, rows)
                bias = bias + weights.drift(exact, codes * scale, rows, form)
                inputs[at] = added(
                    builder, retyped(site[at].tensor, DType.INT8, Quantization.of(scale)).with_value(codes[0])
                )
            sums = np.float32(x.tensor.scale) * scale.reshape(1)
            inputs[12 + gate] = added(builder, _integer_bias(site[12 + gate].tensor, bias, sums, DType.INT32))
        inputs[18] = added(builder, retyped(site[18].tensor, DType.INT8, output.quantization))
        inputs[19] = added(builder, retyped(site[19].tensor, DType.INT16, Quantization.of(_CELL_SCALE)))
        inner = [*[element(DType.FLOAT32)] * 4, retyped(element(DType.INT8), DType.INT8, output.quantization)]
        numbers = tuple(builder.add(replace(t, name=f"{output.name}/intermediate", shape=(0,))) for t in inner)
        return rewritten(replace(site, operator=replace(site.operator, intermediates=numbers)), inputs, [output])
