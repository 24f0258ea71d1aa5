"""Which routine a kernel becomes on a small core, whether that is printed as C or for LLVM."""

import numpy as np

from nnkiln.backends.firmware.constants import Narrower
from nnkiln.backends.firmware.firmware import Job
from nnkiln.backends.firmware.kernels import tiles
from nnkiln.backends.firmware.kernels.scalar import as_routine, one_row
from nnkiln.backends.firmware.rescaling import with_scalar_rescales
from nnkiln.backends.firmware.targets import Core
from nnkiln.codegen.llvm.lanes import Lanes
from nnkiln.compiler.ir import Contraction, Depthwise, Expr, Filter, Kernel, Map
from nnkiln.graph.frozen import frozen

_FEWEST_SPARSE_WEIGHTS = 256


@frozen
class Chosen:
    kernel: Kernel  # a Map or a Routine
    name: str = ""
    pixels_at_once: int = 1
    lanes: Lanes | None = None


class Chooser:
    def __init__(self, job: Job, core: Core) -> None:
        self._core, self._has_sparse_weights, self.narrow = core, job.has_sparse_weights, Narrower(job.stored_bits)
        self._stored_bits = job.stored_bits

    def is_sparse(self, kernel: Filter) -> bool:
        """Whether it leaves its zeros out: where that is quicker, or smaller and what the model's file does too."""
        if not isinstance(kernel, Contraction) or not tiles.has_tiles(kernel) or min(kernel.input.strides) < 0:
            return False
        if kernel.weights.size < _FEWEST_SPARSE_WEIGHTS or kernel.weight_zero_points.any():
            return False
        is_float = kernel.weights.dtype.is_float
        bits = max(self._stored_bits, 8) if is_float else min(self._stored_bits, 8)
        smaller = 0.9 * bits / (bits + 8)
        quicker = self._core.sparse_floats if is_float else self._core.sparse
        density = int(np.count_nonzero(np.asarray(kernel.weights.value))) / kernel.weights.size
        return density < (smaller if self._has_sparse_weights else min(smaller, quicker))

    def choose(self, kernel: Kernel, row: Expr | None) -> Chosen:
        if isinstance(kernel, Filter) and tiles.has_tiles(kernel):
            dense: type[tiles.Tiles] = tiles.DepthwiseTiles
            if not isinstance(kernel, Depthwise):
                dense = tiles.Rectified if tiles.Rectified.suits(kernel, self._core) else tiles.Convolution
            writer = (tiles.Sparse if self.is_sparse(kernel) else dense)(kernel, row, self._core, self.narrow)
            routine = writer.generate()
            return Chosen(routine, type(writer).__name__.lower(), writer.pixels_at_once, writer.lanes)
        kernel = kernel.rewritten(lambda value: with_scalar_rescales(value, self._core.multiply))
        if isinstance(kernel, Filter):
            kernel = as_routine(kernel, row)
        elif isinstance(kernel, Map) and row is not None:
            kernel = one_row(kernel, row)
        return Chosen(kernel.rewritten(self.narrow))
