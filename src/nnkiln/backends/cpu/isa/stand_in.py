"""Runs another instruction set's tiles, layouts and lane orders on this CPU, with plain IR for its own instructions."""

from collections.abc import Sequence
from dataclasses import astuple

from nnkiln.backends.cpu.host.processor import host_features
from nnkiln.codegen.llvm.isa import Dot, Isa


class StandIn(Isa):
    def __init__(self, original: Isa) -> None:
        self._original = original
        self.name = f"{original.name}-stand-in"
        self.features = tuple(sorted(host_features()))
        self.lanes, self.registers = original.lanes, original.registers
        self.multiplies_even_lanes = original.multiplies_even_lanes
        self.fits_rescales = original.fits_rescales and "fma" in self.features
        self.float_dot, self.word_dot = Dot(*astuple(original.float_dot)), Dot(*astuple(original.word_dot))
        self.byte_dot = original.byte_dot and Dot(*astuple(original.byte_dot))
        self.microkernels = {name: Dot(*astuple(dot)) for name, dot in original.microkernels.items()}

    def pack_order(self) -> Sequence[int]:
        return self._original.pack_order()
