"""Gives each contraction of a program its tile, after Winograd's transform where that pays.

In a general program, few rows and many want different tiles. A contraction then has a kernel for each, of which all
but one have no work-groups at any size.
"""

from collections.abc import Mapping
from dataclasses import replace

from nnkiln.backends.opencl.devices import Device
from nnkiln.backends.opencl.kernels import winograd
from nnkiln.backends.opencl.kernels.contraction import generate_contraction
from nnkiln.backends.opencl.kernels.operands import Operands, operands_of
from nnkiln.backends.opencl.kernels.tiles import Problem, Tile
from nnkiln.backends.opencl.kernels.tiling import choose_tiles
from nnkiln.backends.opencl.writer import KernelCode, KernelWriter
from nnkiln.compiler.ir import Buffer, Contraction, Kernel, Map, Program
from nnkiln.compiler.ir.kernels import Schedule, transform_kernels
from nnkiln.graph.frozen import frozen
from nnkiln.graph.sizes import is_symbolic, smaller, typical

_LARGER = 16  # times the usual rows, for a general program's second tile
_TURNING_POINT = 4


@frozen(eq=False)
class Tiled(Schedule):
    operands: Operands
    problem: Problem
    tile: Tile
    runs: int = 1  # or 0, at sizes that another tile serves

    def reads(self, kernel: Map) -> list[Buffer]:
        return self.operands.kernel.reads()

    def multiply_adds(self, defined: int) -> int:
        return self.operands.kernel.multiply_adds * self.runs

    def generate(self, writer: KernelWriter) -> KernelCode:
        code = generate_contraction(self.operands, self.tile, writer)
        return replace(code, groups=code.groups * self.runs)


def with_tiles(program: Program, device: Device, half: bool, given: Mapping[Problem, Tile]) -> Program:
    """`given` has tiles that were measured, or are to be."""
    found: dict[Kernel, Operands] = {}

    def as_products(kernel: Kernel) -> list[Kernel]:
        if not isinstance(kernel, Contraction) or kernel.stored or not (operands := operands_of(kernel, half)):
            return [kernel]
        if not winograd.pays(kernel, operands.problem, device):
            found[kernel] = operands
            return [kernel]
        first, multiply, last = winograd.in_steps(kernel)
        return [first, *as_products(multiply), last]

    program = transform_kernels(program, as_products)
    usual = {kernel: operands.problem for kernel, operands in found.items()}
    large = {
        k: replace(usual[k], rows=usual[k].rows * _LARGER)
        for k in found
        if is_symbolic(found[k].rows) and device.is_gpu
    }
    tiles = choose_tiles([*usual.values()], device) | choose_tiles([*large.values()], device) | dict(given)

    def tiled(kernel: Kernel) -> list[Kernel]:
        if not isinstance(kernel, Contraction) or kernel not in found:
            return [kernel]
        operands, first, second = found[kernel], usual[kernel], large.get(kernel)
        if second is None or tiles[first] == tiles[second]:
            return [replace(kernel, schedule=Tiled(operands, first, tiles[first]))]
        is_large = smaller(operands.rows // (typical(operands.rows) * _TURNING_POINT), 1)
        choices = (first, 1 - is_large), (second, is_large)
        return [replace(kernel, schedule=Tiled(operands, problem, tiles[problem], runs)) for problem, runs in choices]

    return transform_kernels(program, tiled)


def tiled_alone(kernel: Contraction, device: Device, half: bool) -> Contraction:
    if not (operands := operands_of(kernel, half)):
        return kernel
    problem = operands.problem
    return replace(kernel, schedule=Tiled(operands, problem, choose_tiles([problem], device)[problem]))


def tiling_of(kernel: Kernel) -> tuple[Problem, Tile] | None:
    schedule = kernel.schedule if isinstance(kernel, Map) else None
    return (schedule.problem, schedule.tile) if isinstance(schedule, Tiled) else None
