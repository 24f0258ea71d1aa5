"""Puts the kernels of a `Layer`'s template in its place, once that has been through the passes a single time.

What a template derives from arguments that several layers share, such as an attention mask, is computed only once.
"""

from collections import Counter
from collections.abc import Callable, Hashable, Mapping
from dataclasses import replace
from typing import TypeAlias

from nnkiln.compiler.ir import Buffer, Contraction, Kernel, Program, Role, Routine
from nnkiln.compiler.ir.kernels import Layer, transform_kernels
from nnkiln.compiler.ir.statements import Statement
from nnkiln.compiler.ir.stored import StoredMatrix
from nnkiln.graph.frozen import frozen

Source: TypeAlias = Buffer | StoredMatrix
Repack: TypeAlias = Callable[[Contraction, StoredMatrix], Mapping[Buffer, Buffer]]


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


def with_layers_placed(program: Program, prepare: Callable[[Program], Program], repack: Repack) -> Program:
    """`repack` says which buffers give a scheduled kernel another matrix."""
    if not any(isinstance(step, Layer) for step in program.steps):
        return program
    templates: dict[Program, _Template] = {}
    changes: Counter[Source] = Counter()

    def placed(kernel: Kernel) -> list[Kernel]:
        kernels = [kernel]
        if isinstance(kernel, Layer):
            if kernel.template not in templates:
                templates[kernel.template] = _Template(prepare(kernel.template))
            kernels = templates[kernel.template].placed(kernel, changes, repack)
        changes.update(kernel.writes())
        return kernels

    return transform_kernels(program, placed)


class _Template:
    def __init__(self, program: Program) -> None:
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
        kernels: list[Kernel] = []
        for kernel, ends in self._ends.items():
            if not is_filled.issuperset(ends[1]):
                if isinstance(kernel, Contraction) and kernel.stored:
                    renamed |= repack(kernel, layer.matrices[kernel.stored])
                origins = tuple(layer.own_origins[origin] for origin in kernel.origins)
                kernels.append(Placed(original=kernel, renamed=renamed, ends=ends, origins=origins))
        return kernels
