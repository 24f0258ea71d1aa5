"""Puts the kernels of a `Layer`'s template in its place, once that has been through the passes a single time.

What a template derives from arguments that several layers share, such as an attention mask, is computed only once.
"""

from collections import Counter
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace
from typing import TypeAlias

from nnkiln.compiler.ir import Buffer, Contraction, Kernel, Program, Role, Routine, Step
from nnkiln.compiler.ir.kernels import Layer, kernels_in, transform_blocks, transform_kernels
from nnkiln.compiler.ir.statements import Statement
from nnkiln.compiler.ir.stored import StoredMatrix
from nnkiln.compiler.passes.usage import Usage
from nnkiln.graph.frozen import frozen

Source: TypeAlias = Buffer | StoredMatrix
Repack: TypeAlias = Callable[[Contraction, StoredMatrix], Mapping[Buffer, Buffer]]
Join: TypeAlias = Callable[[Sequence[Step], Usage], Sequence[Step]]


@frozen(eq=False, kw_only=True)
class Placed(Routine):
    """The code of `original`, on other buffers."""

    body: tuple[Statement, ...] = ()
    original: Kernel
    renamed: Mapping[Buffer, Buffer]
    ends: tuple[list[Buffer], list[Buffer]]  # what the original reads and writes

    def reads(self) -> list[Buffer]:
        return [self.renamed.get(buffer, buffer) for buffer in self.ends[0]]

    def writes(self) -> list[Buffer]:
        return [self.renamed.get(buffer, buffer) for buffer in self.ends[1]]


def with_layers_placed(
    program: Program, prepare: Callable[[Program], Program], repack: Repack, join: Join | None = None
) -> Program:
    """`repack` says which buffers give a scheduled kernel another matrix. `join` merges kernels in a straight run."""
    if join:
        usage = Usage(program)
        program = replace(program, steps=transform_blocks(program.steps, lambda block: join(block, usage)))
    if not (layers := [step for step in program.steps if isinstance(step, Layer)]):
        return program
    templates: dict[Program, _Template] = {}
    changes: Counter[Source] = Counter()

    def placed(kernel: Kernel) -> list[Kernel]:
        kernels = [kernel]
        if isinstance(kernel, Layer):
            if kernel.template not in templates:
                templates[kernel.template] = _Template(prepare(kernel.template), layers, join)
            kernels = templates[kernel.template].placed(kernel, changes, repack)
        changes.update(kernel.writes())
        return kernels

    return transform_kernels(program, placed)


class _Template:
    def __init__(self, program: Program, layers: Sequence[Layer], join: Join | None) -> None:
        self._ends = {kernel: (kernel.reads(), kernel.writes()) for kernel in program.kernels()}
        self._filled: dict[Hashable, Buffer] = {}
        # For each temporary, the arguments and matrices that it follows from.
        self._sources: dict[Buffer, frozenset[Source]] = {}
        for _ in range(2):  # for buffers that several kernels fill
            for kernel, (reads, writes) in self._ends.items():
                sources: set[Source] = set()
                for buffer in (*reads, *writes):
                    sources |= self._sources.get(buffer, {buffer} if buffer in program.arguments else set())
                if isinstance(kernel, Contraction) and kernel.stored:
                    sources.add(kernel.stored)
                self._sources |= {buffer: frozenset(sources) for buffer in writes if buffer.role is Role.TEMPORARY}
        self._products = [kernel for kernel in self._ends if isinstance(kernel, Contraction) and kernel.stored]
        if join:  # apart, so that what all layers share is still computed once
            common = {b for b in program.inputs if len({layer.bound.get(b) for layer in layers}) == 1}
            shared = [
                k for k, (_, writes) in self._ends.items() if all(self._sources.get(b, {b}) <= common for b in writes)
            ]
            usage, own = Usage(program), [kernel for kernel in self._ends if kernel not in shared]
            kernels = list(kernels_in([*join(shared, usage), *join(own, usage)]))
            self._ends = {kernel: (kernel.reads(), kernel.writes()) for kernel in kernels}
            written = {buffer for kernel in kernels for buffer in kernel.writes()}
            # One that joining has made may follow from anything.
            anything = frozenset[Source]([*program.arguments, *layers[0].matrices])
            self._sources = {b: self._sources.get(b, anything) for b in written if b.role is Role.TEMPORARY}

    def placed(self, layer: Layer, changes: Counter[Source], repack: Repack) -> list[Kernel]:
        """`changes` says how often each buffer has been written so far."""
        renamed, is_filled = dict(layer.bound), set()
        own: dict[Source, Source] = dict([*layer.bound.items(), *layer.matrices.items()])
        for buffer, sources in self._sources.items():
            key = buffer, frozenset((source, own[source], changes[own[source]]) for source in sources)
            if key in self._filled:
                is_filled.add(buffer)
            else:
                self._filled[key] = replace(buffer)
            renamed[buffer] = self._filled[key]
        for product in self._products:
            if product.stored and product.output.buffer not in is_filled:
                renamed |= repack(product, layer.matrices[product.stored])
        kernels: list[Kernel] = []
        for kernel, ends in self._ends.items():
            if not is_filled.issuperset(ends[1]):
                origins = tuple(layer.own_origins[origin] for origin in kernel.origins)
                kernels.append(Placed(original=kernel, renamed=renamed, ends=ends, origins=origins))
        return kernels
