"""What a back end tells the compiler. The compiler itself names no instruction set."""

import math
from collections.abc import Callable, Sequence
from enum import Flag, auto

from nnkiln.compiler.ir import Filter, Kernel
from nnkiln.graph import DType
from nnkiln.graph.frozen import frozen


@frozen
class InputFormat:
    """How a filter kernel wants its input stored. Its channels always lie side by side."""

    dtype: DType
    bias: int = 0  # stored = value − bias
    halo: bool = False  # the padding is in memory, so the kernel has no edges
    slack_bytes: int = 0  # it may read this far past the end


class Pass(Flag):
    """Those that only some targets want. `pipeline` has their order."""

    ATTENTION = auto()  # float attention becomes one kernel
    REDUCTIONS = auto()  # a row's reductions join their reader, even where that computes the terms again
    DEPTHWISE = auto()  # a filter of one channel per group becomes a Depthwise, with no multiplier
    ONE_CHANNEL = auto()  # a Depthwise of a single channel becomes a Contraction
    RESCALE_RULES = auto()  # a float64 rescale becomes a multiply and a shift, wherever that is proved right
    INTEGER_RESCALES = auto()  # a float64 rescale is emulated
    HALF_STORAGE = auto()
    FEEDING = auto()  # a depthwise filter is computed where its projection needs it
    IMAGES = auto()  # a batch goes through large layers a few images at a time
    PIECES = auto()  # a large batch goes through its first layers in pieces, beside the copies to a device
    STORAGE = auto()  # each filter's input is stored as `input_format` asks
    ROWS = auto()  # filters are chained through rings of rows
    HEADS = auto()  # other attention is chained head by head
    LONG_ROWS = auto()  # a Map's short rows are joined, to fill the `lanes`


@frozen
class Target:
    passes: Pass
    lanes: int = 1
    threads: int = 1
    # None where the target has no such kernel, which then runs as a plain Map.
    input_format: Callable[[Filter], InputFormat | None] = lambda kernel: None
    # Comes last: gives a kernel the target's own schedule, and any kernels that must run before it for that.
    schedule: Callable[[Kernel], Sequence[Kernel]] | None = None
    cache_bytes: int = 0  # of one core's L2
    widest_head: float = math.inf  # that its attention kernel takes
