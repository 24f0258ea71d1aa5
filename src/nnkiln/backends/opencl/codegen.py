"""From a lowered program to an image that lacks only the driver's binary."""

import math
from collections.abc import Mapping
from dataclasses import replace
from functools import cache, partial

from nnkiln.backends.opencl.devices import Device
from nnkiln.backends.opencl.dialect import OpenClC
from nnkiln.backends.opencl.image import ALIGNMENT, LONG_WORK, STATUS_ARGUMENT, Argument, Image, Launch, Place
from nnkiln.backends.opencl.joining import Joined, generate_joined, joined
from nnkiln.backends.opencl.kernels import attention, depthwise
from nnkiln.backends.opencl.kernels.elementwise import generate_map, with_short_reductions_unrolled
from nnkiln.backends.opencl.kernels.routine import generate_routine, serial_statements
from nnkiln.backends.opencl.kernels.rows import Rows
from nnkiln.backends.opencl.kernels.stored import generate_stored, repacked, stored_schedule
from nnkiln.backends.opencl.kernels.tiles import Problem, Tile
from nnkiln.backends.opencl.kernels.winograd import Transforming, generate_transform
from nnkiln.backends.opencl.schedule import schedule
from nnkiln.backends.opencl.sharing import shared
from nnkiln.backends.opencl.tiled import Tiled, tiled_alone, tiling_of, with_tiles
from nnkiln.backends.opencl.weights import place_weights
from nnkiln.backends.opencl.writer import STATUS, KernelCode, KernelWriter, with_plain_rescales
from nnkiln.backends.records import KernelRecord, allocations_of
from nnkiln.compiler import pipeline
from nnkiln.compiler.ir import Buffer, Contraction, Depthwise, Filter, Kernel, Map, Program, Routine
from nnkiln.compiler.ir.kernels import Pieces
from nnkiln.compiler.memory.planner import plan_arena
from nnkiln.compiler.passes.layers import Placed, with_layers_placed
from nnkiln.compiler.passes.loops import merge_loops
from nnkiln.compiler.passes.usage import Usage
from nnkiln.compiler.schedule.attention import Attention
from nnkiln.compiler.schedule.traffic import operations
from nnkiln.compiler.target import Pass, Target
from nnkiln.graph import BackendError
from nnkiln.graph.deadlines import check_time
from nnkiln.graph.sizes import at_most


def prepare(program: Program, device: Device, half: bool) -> Program:
    def scheduled(kernel: Kernel) -> list[Kernel]:
        if isinstance(kernel, Contraction) and kernel.stored:
            return [replace(kernel, schedule=stored_schedule(kernel.stored))]
        if isinstance(kernel, Map) and isinstance(kernel.schedule, Attention):
            return attention.with_tile(kernel, kernel.schedule, device)
        return [kernel]

    passes = Pass.INTEGER_RESCALES | Pass.HALF_STORAGE if half else Pass.INTEGER_RESCALES
    if device.has_long_loops:
        passes |= Pass.FEEDING | Pass.REDUCTIONS | Pass.ATTENTION
    target = Target(passes, schedule=scheduled, widest_head=attention.widest_head(device))
    program = pipeline.prepare(
        program, target if device.shares_memory else replace(target, passes=passes | Pass.PIECES)
    )
    return with_layers_placed(
        program, partial(pipeline.prepare, target=target), repacked, partial(joined, device=device)
    )


def generate_program(
    program: Program, device: Device, half: bool, tiles: Mapping[Problem, Tile] | None = None
) -> Image:
    """`tiles` overrule those that would be chosen."""
    program = with_tiles(program, device, half, tiles or {})
    dialect, usage = OpenClC(device), Usage(program)
    codes, works, records = _written(program, dialect, half)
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
        if not device.has_long_loops and code.loop_rounds > device.most_loop_rounds:
            raise BackendError(
                f"a kernel's loops take {code.loop_rounds:,} rounds, and the driver of {device} ends them after "
                f'{device.most_loop_rounds:,}. Use another `device`, or backend="cpu".'
            )
        function = names.setdefault((code.items, code.definition), f"k{number}_{code.name.partition('_')[0]}")
        functions[function] = code
        places = tuple(offsets[buffer] // ALIGNMENT for buffer in code.buffers)
        arguments = tuple(positions[buffer] for buffer in code.arguments)
        given = places, code.numbers, arguments, works[kernel]
        launches[kernel] = Launch(number, function, code.groups, code.items, *given, tiling_of(kernel))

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
        kernels=tuple(records),
        allocations=allocations_of(codes, plan.offsets),
    ).in_words()


def _written(
    program: Program, dialect: OpenClC, half: bool
) -> tuple[dict[Kernel, KernelCode], dict[Kernel, int], list[KernelRecord]]:
    """Each kernel's code, work and record. Those of a layer that repeats are written once."""

    @cache
    def written(kernel: Kernel) -> tuple[KernelWriter, KernelCode, int, KernelRecord]:
        is_serial, work = type(kernel) is Routine, _work(kernel)
        code = generate_kernel(kernel, writer := KernelWriter(dialect, not at_most(work, LONG_WORK - 1)), half)
        record = KernelRecord.of(kernel, code.name, code.problems)
        return writer, code, code.groups * code.items * work if is_serial else work, record

    codes, works, records = {}, {}, []
    for kernel in program.kernels():
        writer, code, works[kernel], record = written(kernel.original if isinstance(kernel, Placed) else kernel)
        if isinstance(kernel, Placed):
            code = writer.finish(code.name, code.groups, code.items, kernel.renamed)
            record = replace(record, operators=KernelRecord.operators_of(kernel))
        codes[kernel] = code
        records.append(record)
    return codes, works, records


def _work(kernel: Kernel) -> int:
    if isinstance(kernel, Routine):
        return kernel.work if isinstance(kernel, Joined) else serial_statements(kernel)
    return operations(kernel) + (0 if isinstance(kernel, Filter) else kernel.multiply_adds)


def program_source(functions: Mapping[str, KernelCode], dialect: OpenClC) -> str:
    definitions = [
        f"__kernel __attribute__((reqd_work_group_size({code.items}, 1, 1)))\nvoid {name}{code.definition}"
        for name, code in functions.items()
    ]
    return "\n\n".join([dialect.preamble(), *definitions])


def generate_kernel(kernel: Kernel, writer: KernelWriter, half: bool) -> KernelCode:
    if isinstance(kernel, Joined):
        return generate_joined(kernel, writer)
    if isinstance(kernel, Routine):
        return generate_routine(kernel, writer)
    if isinstance(kernel, Contraction) and not kernel.schedule:
        kernel = tiled_alone(kernel, writer.device, half)
    if isinstance(kernel.schedule, Tiled):
        return kernel.schedule.generate(writer)
    kernel = kernel.rewritten(with_plain_rescales)
    if isinstance(kernel, Contraction) and isinstance(kernel.schedule, Transforming):
        return generate_transform(kernel, kernel.schedule, writer)
    if isinstance(kernel.schedule, attention.TiledAttention):
        return attention.generate_attention(kernel, kernel.schedule, writer)
    if isinstance(kernel, Contraction) and kernel.stored:
        return generate_stored([kernel], (), writer)
    if isinstance(kernel, Depthwise) and math.prod(kernel.taps) <= depthwise.MOST_TAPS:
        return depthwise.generate_depthwise(kernel, writer)
    plain = merge_loops(with_short_reductions_unrolled(kernel.as_map() if isinstance(kernel, Filter) else kernel))
    rows = Rows(plain, writer.device)
    return rows.generate(writer) if rows.is_worthwhile else generate_map(plain, writer)
