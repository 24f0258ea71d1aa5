"""A float model in which an extra input switches any operator to its quantised form. One compile then serves to
measure what each costs."""

from dataclasses import replace

import numpy as np

from nnkiln.graph import DType, Model, Operator, Tensor
from nnkiln.transform.quantizing.editing import converted, rewritten, written
from nnkiln.transform.quantizing.kinds import ACTIVATION_TYPES
from nnkiln.transform.quantizing.quantizer import Quantizer
from nnkiln.transform.rewriting import Replacement, Site, rewrite
from nnkiln.transform.values import Value


def probe(quantizer: Quantizer, subgraph: int) -> tuple[Model, list[int]]:
    """The model, whose last input has a switch for each of the operators that are listed."""
    study, precisions = quantizer.studies[subgraph], quantizer.plans({})[subgraph].precisions
    listed = [
        index
        for index, precision in enumerate(precisions)
        if precision != "float32" and not (precision in ACTIVATION_TYPES and study.is_moving(index))
    ]
    graph, switches = study.graph, Tensor("switches", DType.BOOL, (len(listed),))
    subgraphs = list(quantizer.model.subgraphs)
    subgraphs[subgraph] = replace(graph, tensors=(*graph.tensors, switches), inputs=(*graph.inputs, len(graph.tensors)))

    def rule(site: Site[None]) -> Replacement:
        builder, exact = site.builder, quantizer.written(site, "float32")
        if site.subgraph != subgraph or site.index not in listed:
            return exact
        own = (
            builder.add(x.tensor) if x and x.tensor.is_variable else n
            for x, n in zip(site.inputs, site.operator.inputs, strict=True)
        )
        twin = replace(site, operator=replace(site.operator, inputs=tuple(own)))
        pairs = zip(
            quantizer.written(twin, precisions[site.index]) or (), exact or rewritten(site, site.inputs), strict=True
        )
        switch = Value(builder, len(graph.tensors)).take(np.array(listed.index(site.index)))
        select = Operator("SELECT_V2", (), ())
        return [written(builder, select, [switch, converted(rough, y.dtype), y], [y.tensor])[0] for rough, y in pairs]

    return rewrite(replace(quantizer.model, subgraphs=tuple(subgraphs)), rule, None)[0], listed
