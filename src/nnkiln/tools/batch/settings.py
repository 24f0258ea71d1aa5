"""A digest of all that a batch's results depend on, but for its inputs. Threads and workers change nothing.

Checkpoints hold it, so it is part of their format: the same model and options give the same digest in every release.
"""

from collections.abc import Iterator
from dataclasses import dataclass, make_dataclass, replace
from itertools import product
from typing import Any

from nnkiln.cache.codec import digest
from nnkiln.graph import Model
from nnkiln.tools.batch.encodings import Parts
from nnkiln.tools.batch.job import Task
from nnkiln.tools.inputs.ports import stated_ports
from nnkiln.tools.inputs.scaling import Scaling

# The fields that count, whichever others these classes have.
_FIELDS = {
    "Subgraph": "tensors operators inputs outputs name",
    "Operator": "name inputs outputs options custom_options intermediates version",
    "Tensor": "name dtype shape quantization data shape_signature is_variable sparsity calibration has_rank "
    "variant_elements",
    "Quantization": "scales zero_points axis block_size",
    "Sparsity": "traversal_order block_map levels",
    "SparseLevel": "dense_size segments indices",
    "Ports": "subgraph inputs outputs about notes",
    "Port": "name tensor metadata",
    "TensorMetadata": "name description mean std axis_labels value_labels sample_rate",
    "Scaling": "mean std source",
}
_RECORDS = {name: make_dataclass(name, fields.split(), eq=False, repr=False) for name, fields in _FIELDS.items()}


@dataclass(frozen=True)
class Settings:
    model: Model
    task: Task
    runner: tuple[str, str]  # the back end and the precision
    signature: str | None
    rate: int | None
    scaling: Scaling | None
    first_drawing: str | None = None  # its path, which tells where all go

    def digest(self, header: Parts) -> str:
        task, ports = self.task, stated_ports(self.model, self.signature, self.rate)
        shown: tuple[object, ...] = task.files, task.labels and task.labels.contents, task.top, task.raw, header
        if (later := (task.limits.threshold, task.limits.iou, self.first_drawing)) != (None, None, None):
            shown += later  # options that the first release lacked
        return digest(_counted((self.model.subgraphs, self.runner, ports, self.scaling, shown)))

    def earlier_digests(self, header: Parts) -> Iterator[str]:
        """An earlier release may have done without the --rate, --mean or --std that this one asks for."""
        for rate, scaling in dict.fromkeys(product((self.rate, None), (self.scaling, None))):
            yield replace(self, rate=rate, scaling=scaling).digest(header)


def _counted(value: Any) -> Any:
    if type(value) is tuple:
        return tuple(map(_counted, value))
    if (name := type(value).__name__) in _RECORDS:
        return _RECORDS[name](*(_counted(getattr(value, field)) for field in _FIELDS[name].split()))
    return value
