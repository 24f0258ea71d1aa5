"""Orders the nodes of a stage so that a run passes between a device and the host less often."""

from collections.abc import Mapping, Sequence
from itertools import chain, groupby

from nnkiln.graph import Subgraph
from nnkiln.ops import Node
from nnkiln.transform.liveness import has_effect


def with_fewer_crossings(nodes: Sequence[Node], places: Mapping[Node, object], subgraph: Subgraph) -> list[Node]:
    """Each node joins the first region of its back end that has its inputs. Those with state keep their order.

    Where that saves no region the model's order stays, in which tensors are short-lived.
    """
    regions: list[list[Node]] = []
    made_in: dict[int, int] = {}
    last_effect = 0
    for node in nodes:
        stated = subgraph.operators[node.index]  # a node that counts has an output which the subgraph lacks
        is_impure = has_effect(stated, subgraph) or any(t is not None and t.is_variable for t in node.inputs)
        earliest = max([last_effect if is_impure else 0, *(made_in.get(n, 0) for n in node.operator.inputs)])
        fitting = (at for at in range(earliest, len(regions)) if places.get(regions[at][0]) == places.get(node))
        at = next(fitting, len(regions))
        if at == len(regions):
            regions.append([])
        regions[at].append(node)
        made_in.update(dict.fromkeys(node.operator.outputs, at))
        last_effect = at if is_impure else last_effect
    return list(chain(*regions) if len(regions) < len(list(groupby(nodes, places.get))) else nodes)
