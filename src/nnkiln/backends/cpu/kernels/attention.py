"""The driver of fused attention: an item is one head, through all the stages."""

from collections.abc import Callable

from nnkiln.backends.cpu.kernels.parts import Parts
from nnkiln.codegen.llvm.builder import Value
from nnkiln.codegen.llvm.function import KernelCode, KernelFunction
from nnkiln.codegen.llvm.isa import Isa
from nnkiln.codegen.llvm.maps import generate_map
from nnkiln.compiler.ir import Kernel, Map
from nnkiln.compiler.schedule.attention import Attention


def generate_attention(kernel: Attention, isa: Isa, generate: Callable[[Kernel], KernelCode]) -> KernelCode:
    function, heads = KernelFunction(isa), kernel.heads
    codes = [generate_map(s, isa, fewest_items=heads) if type(s) is Map else generate(s) for s in kernel.stages]
    if any(code.items % heads for code in codes):
        raise AssertionError("each head must have whole items")
    b, parts = function.b, Parts(function, codes)

    def emit_head(head: Value) -> None:
        for number, code in enumerate(codes):
            first = b.binary("mul", head, code.items // heads)
            parts.call(number, first, b.binary("add", first, code.items // heads))

    b.for_each(function.begin, function.end, emit_head)
    return parts.finish("attention", heads, sum(code.cycles for code in codes), kernel.scratch_bytes)
