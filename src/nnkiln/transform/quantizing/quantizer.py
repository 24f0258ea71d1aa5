"""Writes the quantised model, for any choice of the operators that get more bits."""

from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property, partial
from itertools import accumulate
from typing import Any

from nnkiln.graph import DType, Model, Quantization, Subgraph, Tensor
from nnkiln.transform.quantizing import floats, weights
from nnkiln.transform.quantizing.editing import added, converted, retyped, rewritten
from nnkiln.transform.quantizing.exceptions import exceptions
from nnkiln.transform.quantizing.integers import OnIntegers, float_bias, with_weights
from nnkiln.transform.quantizing.kinds import ACTIVATION_TYPES, LSTM, Precision, Scheme
from nnkiln.transform.quantizing.plans import Place, Plan, Raised
from nnkiln.transform.quantizing.study import Study
from nnkiln.transform.rewriting import Changed, Replacement, Site, rewrite
from nnkiln.transform.values import Value


class Quantizer:
    """Let its `studies` observe `model` before asking for anything that needs ranges."""

    def __init__(self, model: Model, scheme: Scheme, ends: DType, is_uniform: bool) -> None:
        """`ends` is the type for float inputs and outputs, where their ranges are known."""
        self._is_uniform = is_uniform
        self.scheme, self.ends, self.model = scheme, ends, floats.with_builtins(model)
        if scheme != "float16":
            self.model = floats.prepared(self.model, scheme in ACTIVATION_TYPES)
        self.studies = [Study(graph) for graph in self.model.subgraphs]
        self._layers: dict[tuple[Place, Precision, Quantization | None], weights.Rounded] = {}
        self._tables: dict[tuple[int, int, Precision, int], Tensor] = {}

    @cached_property
    def _excepted(self) -> list[dict[int, Precision]]:
        return [
            {} if self._is_uniform else exceptions(study, self.scheme, self.ends is DType.FLOAT32)
            for study in self.studies
        ]

    def plans(self, raised: Raised) -> list[Plan]:
        own = [{index: bits for (graph, index), bits in raised.items() if graph == n} for n in range(len(self.studies))]
        return [Plan(study, self.scheme, own[n], self._excepted[n]) for n, study in enumerate(self.studies)]

    def quantized(self, raised: Raised, tell: Callable[[int, int], object] | None = None) -> Model:
        """`tell` gets the number of operators that are done, and of all."""
        starts = [0, *accumulate(len(study.graph.operators) for study in self.studies)]
        plans, ends, is_float = self.plans(raised), self.ends, self.ends is DType.FLOAT32
        inputs = {s.graph.tensors[n].name: (s, n) for s in self.studies for n in s.graph.inputs if s.has_range(n)}

        def input_like(tensor: Tensor) -> Tensor:
            if is_float or tensor.name not in inputs:
                return tensor
            study, number = inputs[tensor.name]
            return retyped(tensor, ends, _at_an_end(study, number, ends))

        def rule(site: Site[None]) -> Replacement:
            study = self.studies[site.subgraph]
            results = self.written(site, plans[site.subgraph].precisions[site.index])
            if tell:
                tell(starts[site.subgraph] + site.index + 1, starts[-1])
            if site.is_last and study.observed and not is_float:
                results = results or rewritten(site, site.inputs)
            return results and list(map(partial(result_of, study), site.operator.outputs, results))

        def result_of(study: Study, number: int, y: Value) -> Value | Changed:
            if study.graph.tensors[number].dtype is not DType.FLOAT32:
                return y
            restored = converted(y, DType.FLOAT32)
            if not is_float and number in study.graph.outputs and study.has_range(number) and y.dtype is not ends:
                source = restored if y.dtype is DType.INT16 and ends is DType.UINT8 else y
                return Changed(converted(source, ends, _at_an_end(study, number, ends, y.tensor)), restored)
            return y if restored == y else Changed(y, restored)

        model = rewrite(self.model, rule, None, input_like=input_like, changes_outputs=not is_float)[0]
        return replace(model, subgraphs=tuple(map(_with_distinct_names, model.subgraphs)))

    def rounded(self, place: Place, precision: Precision, x: Tensor | None) -> weights.Rounded:
        """A layer's weights and bias, for an input of the form `x`."""
        if (key := (place, precision, x.quantization if x else None)) not in self._layers:
            study, index = self.studies[place[0]], place[1]
            like = study.graph.tensors[study.graph.operators[index].inputs[1]]
            patches = study.patches[index].rows if index in study.patches else None
            self._layers[key] = weights.rounded_layer(
                study.layers[index], like, precision, patches, study.guide(index), x
            )
        return self._layers[key]

    def share_of_weights(self, place: Place) -> float:
        """Of an int8 operator's noise, about what 16-bit activations would leave."""
        study, index = self.studies[place[0]], place[1]
        output = study.graph.operators[index].outputs[0]
        if self.scheme != "int8" or index not in study.layers or not study.has_range(output):
            return 0
        noise = self.rounded(place, "int8", None).noise
        return noise / (noise + study.quantization(output, DType.INT8).scale ** 2 / 6)

    def stored(self, place: Place, position: int, precision: Precision) -> Tensor:
        """One of the `stored_positions` of an operator."""
        study = self.studies[place[0]]
        op = study.graph.operators[place[1]]
        tensor = study.graph.tensors[op.inputs[position]]
        if place[1] in study.layers and precision != "float16":
            return self.rounded(place, precision, None).weights
        is_transposed = op.name == "BATCH_MATMUL" and bool(op.options.get(("adj_x", "adj_y")[position])) != bool(
            position
        )
        axis = tensor.rank - 2 + is_transposed if op.name == "BATCH_MATMUL" else 4 * (op.name == "CONV_3D")
        in_blocks = precision == "int4" and op.name == "EMBEDDING_LOOKUP" and tensor.shape[1:] == tensor.shape[-1:]
        in_blocks = in_blocks and tensor.shape[-1] % weights.BLOCK == 0
        if (key := (place[0], op.inputs[position], precision, -1 if in_blocks else axis)) not in self._tables:
            dtype = DType.INT4 if precision == "int4" else DType.INT8
            is_half = precision == "float16"
            self._tables[key] = (
                weights.halved(tensor) if is_half else weights.rounded_table(tensor, axis, dtype, in_blocks)
            )
        return self._tables[key]

    def written(self, site: Site[None], precision: Precision) -> list[Value] | None:
        """The outputs of an operator at that precision, or None if it stays as it is."""
        study = self.studies[site.subgraph]
        if precision not in ACTIVATION_TYPES:
            return self._on_floats(site, study, precision)
        writer = OnIntegers(site, study, ACTIVATION_TYPES[precision])
        if site.index in study.layers:
            x = writer.input(study.layers[site.index].data_at)
            return writer.layer(x, self.rounded((site.subgraph, site.index), precision, x.tensor))
        if site.name == LSTM:
            return writer.lstm()
        return writer.moving() if study.is_moving(site.index) else writer.computing()

    def _on_floats(self, site: Site[None], study: Study, precision: Precision) -> list[Value] | None:
        place, layer, inputs = (site.subgraph, site.index), study.layers.get(site.index), site.inputs
        if layer and precision != "float16":  # equalisation may have changed it
            bias = layer.bias if precision == "float32" else self.rounded(place, precision, None).bias
            if precision == "float32" and layer.weights is site[1].tensor.value:
                return None
            inputs = with_weights(site, layer.bias_at, site[1].tensor.with_value(layer.weights), float_bias(site, bias))
        elif precision == "float32":
            return None
        inputs, options = list(inputs), dict[str, Any]()
        for position in weights.stored_positions(study, site.index, precision) if precision != "float32" else ():
            stored = added(site.builder, self.stored(place, position, precision))
            is_hybrid = precision != "float16" and site.name in ("FULLY_CONNECTED", "EMBEDDING_LOOKUP")
            is_hybrid |= site.name == "CONV_2D" and precision == "dynamic" and layer is not None and layer.groups == 1
            inputs[position] = stored if is_hybrid else converted(stored, DType.FLOAT32)
            if is_hybrid and site.name == "FULLY_CONNECTED":
                options["asymmetric_quantize_inputs"] = True
        return rewritten(site, inputs, **options)


def _at_an_end(study: Study, number: int, dtype: DType, computed: Tensor | None = None) -> Quantization:
    """uint8 has int8's range, so that nothing is rounded between them."""
    inner = DType.INT16 if dtype is DType.INT16 else DType.INT8
    form = computed.quantization if computed and computed.dtype is inner else None
    form = form or study.quantization(number, inner)
    return Quantization.of(form.scale, form.zero_point + 128 * (dtype is DType.UINT8))


def _with_distinct_names(graph: Subgraph) -> Subgraph:
    """The forms of one tensor all have its name. The ends keep it, and else the one that is computed first."""
    ends, counts = dict.fromkeys((*graph.inputs, *graph.outputs)), Counter[str]()
    tensors = list(graph.tensors)
    for number in ends | dict.fromkeys(range(len(tensors))):
        name = tensors[number].name
        counts[name] += 1
        if counts[name] > 1 and number not in ends:
            tensors[number] = replace(tensors[number], name=f"{name}_{tensors[number].dtype}_{counts[name] - 1}")
    return replace(graph, tensors=tuple(tensors))
