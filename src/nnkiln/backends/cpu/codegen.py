"""From a lowered program to an image: the compiler's passes with this instruction set's answers, then the kernels."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import Any

import numpy as np

from nnkiln import debug
from nnkiln.backends.cpu import machine
from nnkiln.backends.cpu.entry import Call, entry_points
from nnkiln.backends.cpu.host.cores import USUAL_CACHE_BYTES
from nnkiln.backends.cpu.image import Description, General, Image
from nnkiln.backends.cpu.kernels import winograd, winograd_stages
from nnkiln.backends.cpu.kernels.attention import generate_attention
from nnkiln.backends.cpu.kernels.chains import generate_chain
from nnkiln.backends.cpu.kernels.contraction import generate_contraction
from nnkiln.backends.cpu.kernels.depthwise import DepthwiseGenerator
from nnkiln.backends.cpu.kernels.depthwise_arm import ArmDepthwise
from nnkiln.backends.cpu.kernels.fill import generate_fill
from nnkiln.backends.cpu.kernels.matrix_contraction import OnMatrixUnit, generate_matrix_contraction
from nnkiln.backends.cpu.kernels.matrix_product import MatrixProduct
from nnkiln.backends.cpu.kernels.microkernels.plain import Tiled
from nnkiln.backends.cpu.kernels.narrow_depthwise import with_full_registers
from nnkiln.backends.cpu.kernels.operands import input_format
from nnkiln.backends.cpu.kernels.packing import pack
from nnkiln.backends.cpu.kernels.sparse import generate_sparse
from nnkiln.backends.cpu.kernels.sparse_packing import Sparse, with_sparsity
from nnkiln.backends.cpu.kernels.stored_arm import ArmProduct
from nnkiln.backends.cpu.kernels.stored_packing import Streamed, pack_stored, suits_matrix_unit
from nnkiln.backends.cpu.kernels.stored_product import StoredProduct
from nnkiln.backends.cpu.kernels.transposing import generate_transposing
from nnkiln.backends.cpu.memory import ALIGNMENT, as_constant
from nnkiln.backends.cpu.parallel import ParallelEmitter
from nnkiln.backends.cpu.pieces import OneModule, Pieces
from nnkiln.backends.cpu.sharing import share_out
from nnkiln.backends.progress import counted
from nnkiln.backends.records import KernelRecord, allocations_of
from nnkiln.cache import DiskCache
from nnkiln.cache.codec import Deferred
from nnkiln.codegen.llvm.context import ARENA_BASE, FIRST_ARGUMENT_BASE
from nnkiln.codegen.llvm.function import KernelCode
from nnkiln.codegen.llvm.isa import Isa
from nnkiln.codegen.llvm.maps import generate_map
from nnkiln.codegen.llvm.routines import generate_routine
from nnkiln.compiler import pipeline
from nnkiln.compiler.ir import Buffer, Contraction, Depthwise, Kernel, Map, Program, Role, Routine
from nnkiln.compiler.ir.kernels import conditions_in
from nnkiln.compiler.ir.stored import StoredMatrix
from nnkiln.compiler.memory.planner import plan_arena, plan_for_threads
from nnkiln.compiler.passes.layers import Placed, with_layers_placed
from nnkiln.compiler.schedule.attention import Attention
from nnkiln.compiler.schedule.chains import Chain
from nnkiln.compiler.schedule.traffic import operations
from nnkiln.compiler.target import Pass, Target
from nnkiln.graph.deadlines import check_time
from nnkiln.graph.formulas import Formulas
from nnkiln.graph.sizes import is_symbolic, largest, typical

_PASSES = Pass.ATTENTION | Pass.DEPTHWISE | Pass.ONE_CHANNEL | Pass.STORAGE | Pass.LONG_ROWS
_PASSES |= Pass.IMAGES | Pass.ROWS | Pass.HEADS
# A kernel is long from about 10 ms, which leaves room for cache misses and subnormal numbers to slow it many times.
_LONG_CYCLES = 1 << 25
_LONG_BYTES = 1 << 26  # that it writes: their pages may be new


def compile_program(
    program: Program,
    isa: Isa,
    threads: int = 1,
    *,
    kernel_cache: DiskCache | None = None,
    cache_bytes: int = USUAL_CACHE_BYTES,
) -> Image:
    """Without a `kernel_cache`, even one that is off, the code is one object file."""
    program = prepare(program, isa, threads, cache_bytes)
    if kernel_cache and not debug.level():
        with ParallelEmitter(isa) as emitter:
            pieces = Pieces(machine.kernel_attributes(isa), emitter, kernel_cache)
            source, image = generate_module(program, isa, threads, pieces)
            code, others = pieces.finish(source)
        return replace(image, code=code, pieces=others)
    source, image = generate_module(program, isa, threads)
    debug.show(debug.Level.IR, lambda: source)
    debug.show(debug.Level.ASSEMBLY, lambda: machine.emit_assembly(source, isa))
    return replace(image, code=machine.emit_object(source, isa))


def prepare(program: Program, isa: Isa, threads: int = 1, cache_bytes: int = USUAL_CACHE_BYTES) -> Program:
    def scheduled(kernel: Kernel) -> Sequence[Kernel]:
        if isinstance(kernel, Contraction) and kernel.stored:
            return [replace(kernel, schedule=pack_stored(kernel, kernel.stored, isa))]
        if isinstance(kernel, Contraction):
            quicker = with_sparsity(kernel, isa) or winograd.with_winograd(kernel, isa, threads)
            return quicker or pack(kernel, isa, threads, has_scratch=True)
        if isinstance(kernel, Routine) or not isinstance(chain := kernel.schedule, Chain):
            return [kernel]
        packed = [pack(stage, isa) if isinstance(stage, Contraction) else [stage] for stage in chain.stages]
        packers, stages = [each for kernels in packed for each in kernels[:-1]], [kernels[-1] for kernels in packed]
        return [*packers, replace(kernel, schedule=replace(chain, stages=tuple(stages)))]

    def repacked(kernel: Contraction, matrix: StoredMatrix) -> dict[Buffer, Buffer]:
        first, own = kernel.schedule, pack_stored(kernel, matrix, isa)
        assert isinstance(first, Streamed)
        return {first.words: own.words, first.factors: own.factors}

    target = Target(_PASSES, isa.lanes, threads, partial(input_format, isa=isa), scheduled, cache_bytes)
    return with_layers_placed(pipeline.prepare(program, target), partial(pipeline.prepare, target=target), repacked)


def generate_module(program: Program, isa: Isa, threads: int = 1, pieces: OneModule | None = None) -> tuple[str, Image]:
    """The LLVM IR of a prepared program, less what `pieces` has elsewhere; and its image but for the code."""
    plan = (plan_for_threads if threads > 1 else plan_arena)(program.steps, ALIGNMENT)
    bases = {buffer: number for number, buffer in enumerate(program.arguments, FIRST_ARGUMENT_BASE)}

    def place_of(buffer: Buffer) -> tuple[int, int]:
        if buffer.role is Role.TEMPORARY:
            return ARENA_BASE, plan.offsets[buffer]
        return bases.setdefault(buffer, FIRST_ARGUMENT_BASE + len(bases)), 0

    pieces = pieces or OneModule(machine.kernel_attributes(isa))
    calls: dict[Kernel, Call] = {}
    places: list[int] = []
    records, scratch = [], []
    written: dict[Kernel, tuple[KernelCode, bool, str, KernelRecord]] = {}
    for number, kernel in enumerate(counted(list(program.kernels()))):
        check_time()
        original, renamed = (kernel.original, kernel.renamed) if isinstance(kernel, Placed) else (kernel, {})
        if original not in written:
            code, polls = _interruptible_code(original, isa)
            if code.items < 1:
                raise AssertionError("a kernel takes at least one item")
            symbol = pieces.symbol_of(code, f"{code.name}_{number}")
            record = KernelRecord.of(original, code.name, code.problems)
            written[original] = replace(code, body="", declarations=()), polls, symbol, record
        code, polls, symbol, record = written[original]
        calls[kernel] = Call(number, symbol, len(places), bool(code.problems), code.cycles, polls)
        places += code.items, 1, 1
        for place in code.places:
            places += place_of(renamed.get(place, place)) if isinstance(place, Buffer) else [place]
        records.append(record if kernel is original else replace(record, operators=KernelRecord.operators_of(kernel)))
        scratch.append(code.scratch_bytes)
    elsewhere = pieces.close()
    flags = {}
    for flag in conditions_in(program.steps):
        flags[flag] = len(places)
        places += place_of(flag)
    entries = entry_points(program.steps, calls, flags, len(program.arguments), elsewhere, isa.architecture)
    description = Description(tuple(records), allocations_of(program.kernels(), plan.offsets))
    image = Image(
        code=b"",
        pieces=(),
        piece_symbols=tuple(elsewhere),
        constants=tuple(as_constant(buffer.data) for buffer in bases if buffer.data is not None),
        places=np.array([0 if is_symbolic(word) else word for word in places], np.int64),
        argument_count=len(program.arguments),
        arena_bytes=plan.arena_bytes,
        scratch_bytes=-(-largest(scratch) // ALIGNMENT) * ALIGNMENT,
        uses_threads=False,
        description=Deferred(lambda: description),
    )
    if is_symbolic(*places, image.arena_bytes, image.scratch_bytes):
        return pieces.last(entries), _general(image, places, calls)
    uses_threads = share_out(image.places, {call.places: call.cycles for call in calls.values()}, threads)
    return pieces.last(entries), replace(image, uses_threads=uses_threads)


def _general(image: Image, places: Sequence[int], calls: Mapping[Kernel, Call]) -> Image:
    """A kernel's cycles are taken to grow as its work does."""
    positions = [position for position, word in enumerate(places) if is_symbolic(word)]
    work_of = cache(_work)
    works = [work_of(kernel.original if isinstance(kernel, Placed) else kernel) for kernel in calls]
    sizes: Any = [places[position] for position in positions], works, image.arena_bytes, image.scratch_bytes
    formulas, (words, work_words, arena_bytes, scratch_bytes) = Formulas.of(sizes)
    shared = tuple(
        (call.places, word.number, call.cycles / typical(work)) if is_symbolic(work) else (call.places, -1, call.cycles)
        for call, work, word in zip(calls.values(), works, work_words, strict=True)
    )
    described, (kernels, allocations) = Formulas.of((image.kernels, image.allocations))
    numbers = np.array([word.number for word in words], np.intp)
    general = General(formulas, np.array(positions, np.intp), numbers, shared)
    description = Description(kernels, allocations, described)
    return replace(
        image,
        arena_bytes=arena_bytes,
        scratch_bytes=scratch_bytes,
        description=Deferred(lambda: description),
        general=general,
    )


def _work(kernel: Kernel) -> int:
    return 1 if isinstance(kernel, Routine) else kernel.multiply_adds + operations(kernel)


def _interruptible_code(kernel: Kernel, isa: Isa) -> tuple[KernelCode, bool]:
    """The code, and whether it polls. Only a run tells how long a Routine takes, or a kernel of any size."""
    if not isinstance(kernel, Routine) and not is_symbolic(_work(kernel)):
        code = generate_fill(kernel, isa) or generate_kernel(kernel, isa)
        if code.cycles < _LONG_CYCLES and kernel.output.size * kernel.output.buffer.element_bytes < _LONG_BYTES:
            return code, False
    polling = copy.copy(isa)
    polling.polls = True
    return generate_fill(kernel, polling) or generate_kernel(kernel, polling), True


def generate_kernel(kernel: Kernel, isa: Isa) -> KernelCode:
    match kernel:
        case Routine():
            return generate_routine(kernel, isa)
        case Map(schedule=Chain() as chain):
            return generate_chain(chain, isa, generate_kernel)
        case Map(schedule=Attention() as attention):
            return generate_attention(kernel, attention, isa)
        case Contraction(schedule=Streamed() as streamed) if kernel.stored:
            plain = ArmProduct if streamed.is_signed else StoredProduct
            kind = MatrixProduct if suits_matrix_unit(kernel, kernel.stored, isa) else plain
            return kind(kernel, kernel.stored, streamed, isa).generate()
        case Contraction(schedule=Sparse() as sparse):
            return generate_sparse(kernel, sparse, isa)
        case Contraction(schedule=Tiled() as tiled) if tiled.microkernel is OnMatrixUnit:
            return generate_matrix_contraction(kernel, tiled, isa)
        case Contraction(schedule=Tiled() as tiled):
            return generate_contraction(kernel, tiled, isa)
        case Contraction(schedule=winograd.InputTransform() as first):
            return winograd_stages.generate_input_transform(kernel, first, isa)
        case Contraction(schedule=winograd.OutputTransform() as last):
            return winograd_stages.generate_output_transform(kernel, last, isa)
        case Depthwise():
            generator = ArmDepthwise if isa.architecture == "aarch64" else DepthwiseGenerator
            return generator(with_full_registers(kernel, isa), isa).generate()
    return generate_transposing(kernel, isa) or generate_map(kernel, isa)
