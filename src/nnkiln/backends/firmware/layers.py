"""What each layer of an export takes, for its report."""

from collections.abc import Callable, Iterator, Mapping

from nnkiln.backends.firmware.arranging import Arrangement, Chained, Finished
from nnkiln.backends.firmware.firmware import Cost, Layer
from nnkiln.backends.firmware.scripts import Script
from nnkiln.compiler.ir.kernels import kernels_in

_DISPATCH = Cost(25, 40)  # of one record of a script


def layers_of(
    arranged: Arrangement, scripts: Mapping[Chained, Script], cost_of: Callable[[Finished], Cost] | None
) -> Iterator[Layer]:
    """The stages of a chain share its memory, and the cost of moving its lines."""
    for kernel in kernels_in(arranged.steps):
        ram_bytes = arranged.plan.needs[kernel]
        if isinstance(kernel, Finished):
            yield Layer(kernel.origins, ram_bytes, by_rows=False, cost=cost_of(kernel) if cost_of else None)
            continue
        assert isinstance(kernel, Chained)
        cases = scripts[kernel].cases
        costs = {at: (cost_of(case.kernel) + _DISPATCH) * case.calls for at, case in cases.items()} if cost_of else {}
        shown = [at for at, stage in enumerate(kernel.stages) if stage.origins]
        shared = sum((cost for at, cost in costs.items() if at not in shown), Cost()) * (1 / max(len(shown), 1))
        for at in shown:
            yield Layer(kernel.stages[at].origins, ram_bytes, by_rows=True, cost=costs[at] + shared if costs else None)
