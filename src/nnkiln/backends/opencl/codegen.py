"""From a lowered program to an image that lacks only the driver's binary."""

import math
from collections.abc import Mapping

from nnkiln.backends.opencl.devices import Device
from nnkiln.backends.opencl.dialect import OpenClC
from nnkiln.backends.opencl.image import ALIGNMENT, LONG_WORK, STATUS_ARGUMENT, Argument, Image, Launch, Place
from nnkiln.backends.opencl.kernels import depthwise
from nnkiln.backends.opencl.kernels.elementwise import generate_map, with_short_reductions_unrolled
from nnkiln.backends.opencl.kernels.routine import generate_routine, serial_statements
from nnkiln.backends.opencl.kernels.rows import Rows
from nnkiln.backends.opencl.kernels.tiling import Problem, Tile
from nnkiln.backends.opencl.kernels.winograd import Transforming, generate_transform
from nnkiln.backends.opencl.schedule import schedule
from nnkiln.backends.opencl.sharing import shared
from nnkiln.backends.opencl.tiled import Tiled, tiled_alone, tiling_of, with_tiles
from nnkiln.backends.opencl.weights import place_weights
from nnkiln.backends.opencl.writer import STATUS, KernelCode, KernelWriter, with_plain_rescales
from nnkiln.backends.records import KernelRecord, allocations_of
from nnkiln.compiler import pipeline
from nnkiln.compiler.ir import Buffer, Contraction, Depthwise, Filter, Kernel, Program, Routine
from nnkiln.compiler.ir.kernels import Pieces
from nnkiln.compiler.memory.planner import plan_arena
from nnkiln.compiler.passes.loops import merge_loops
from nnkiln.compiler.passes.usage import Usage
from nnkiln.compiler.schedule.traffic import operations
from nnkiln.compiler.target import Pass, Target
from nnkiln.graph import BackendError
from nnkiln.graph.deadlines import check_time
from nnkiln.graph.sizes import at_most


def prepare(program: Program, device: Device, half: bool) -> Program:
    passes = Pass.INTEGER_RESCALES | Pass.HALF_STORAGE if half else Pass.INTEGER_RESCALES
    if device.most_loop_rounds == math.inf:
        passes |= Pass.FEEDING
    if not device.shares_memory:
        passes |= Pass.PIECES
    return pipeline.prepare(program, Target(passes))


def generate_program(
    program: Program, device: Device, half: bool, tiles: Mapping[Problem, Tile] | None = None
) -> Image:
    """`tiles` overrule those that would be chosen."""
    program = with_tiles(program, device, half, tiles or {})
    dialect, usage = OpenClC(device), Usage(program)
    works = {k: serial_statements(k) if isinstance(k, Routine) else operations(k) for k in program.kernels()}
    codes = {
        k: generate_kernel(k, KernelWriter(dialect, not at_most(work, LONG_WORK - 1)), half)
        for k, work in works.items()
    }
    codes = dict(zip(codes, shared(list(codes.values())), strict=True))
    weights, weight_offsets, weight_positions = place_weights(list(codes.values()))
    sent = {buffer for at, buffer in enumerate(program.inputs) if at not in program.updates.values()}
    sent |= {program.outputs[at] for at in program.updates}
    sent -= {buffer for step in program.steps if isinstance(step, Pieces) for buffer in step.taken}
    positions = {STATUS: STATUS_ARGUMENT} | {buffer: at for at, buffer in enumerate(program.arguments)}
    positions |= weight_positions
    plan = plan_arena(program.steps, ALIGNMENT)
    offsets = {**weight_offsets, **plan.offsets}

    names: dict[tuple[int, str], str] = {}  # of each distinct function
    functions: dict[str, KernelCode] = {}
    launches = {}
    for number, (kernel, code) in enumerate(codes.items()):
        check_time()
        if device.most_loop_rounds < math.inf and code.loop_rounds > device.most_loop_rounds:
            raise BackendError(
                f"a kernel's loops take {code.loop_rounds:,} rounds, and the driver of {device} ends them after "
                f'{device.most_loop_rounds:,}. Use another `device`, or backend="cpu".'
            )
        work = code.groups * code.items * works[kernel] if isinstance(kernel, Routine) else works[kernel]
        function = names.setdefault((code.items, code.definition), f"k{number}_{code.name.partition('_')[0]}")
        functions[function] = code
        places = tuple(offsets[buffer] // ALIGNMENT for buffer in code.buffers)
        arguments = tuple(positions[buffer] for buffer in code.arguments)
        given = places, code.numbers, arguments
        launches[kernel] = Launch(number, function, code.groups, code.items, *given, work, tiling_of(kernel))

    def argument(buffer: Buffer) -> Argument:
        return Argument(buffer.nbytes, buffer in sent, bool(usage.writers[buffer]))

    def place_of(buffer: Buffer) -> Place:
        return Place(positions.get(buffer), offsets.get(buffer, 0))

    return Image(
        source=program_source(functions, dialect) if functions else "",
        binary=b"",
        weights=weights,
        arguments=tuple(map(argument, program.inputs + program.outputs)),
        arena_bytes=plan.arena_bytes,
        commands=schedule(program.steps, launches, place_of, usage),
        kernels=tuple(KernelRecord.of(kernel, code.name, code.problems) for kernel, code in codes.items()),
        allocations=allocations_of(codes, plan.offsets),
    ).in_words()


def program_source(functions: Mapping[str, KernelCode], dialect: OpenClC) -> str:
    definitions = [
        f"__kernel __attribute__((reqd_work_group_size({code.items}, 1, 1)))\nvoid {name}{code.definition}"
        for name, code in functions.items()
    ]
    return "\n\n".join([dialect.preamble(), *definitions])


def generate_kernel(kernel: Kernel, writer: KernelWriter, half: bool) -> KernelCode:
    if isinstance(kernel, Routine):
        return generate_routine(kernel, writer)
    if isinstance(kernel, Contraction) and not kernel.schedule:
        kernel = tiled_alone(kernel, writer.device, half)
    if isinstance(kernel.schedule, Tiled):
        return kernel.schedule.generate(writer)
    kernel = kernel.rewritten(with_plain_rescales)
    if isinstance(kernel, Contraction) and isinstance(kernel.schedule, Transforming):
        return generate_transform(kernel, kernel.schedule, writer)
    if isinstance(kernel, Depthwise) and math.prod(kernel.taps) <= depthwise.MOST_TAPS:
        return depthwise.generate_depthwise(kernel, writer)
    plain = merge_loops(with_short_reductions_unrolled(kernel.as_map() if isinstance(kernel, Filter) else kernel))
    rows = Rows(plain, writer.device)
    return rows.generate(writer) if rows.is_worthwhile else generate_map(plain, writer)
