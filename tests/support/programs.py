"""Programs written directly in the compiler's intermediate form, and what the CPU back end makes of a model."""

import numpy as np

import nnkiln
from nnkiln.backends.cpu import codegen
from nnkiln.backends.cpu.host.executable import CpuExecutable
from nnkiln.backends.cpu.isa.choice import chosen_isa
from nnkiln.compiler.ir import Buffer, Program, Role, View
from nnkiln.compiler.lowering.emitter import Emitter
from nnkiln.graph import DType
from support.guard import guarded


class Sketch(Emitter):
    """An emitter with inputs and outputs of its own."""

    def __init__(self):
        super().__init__()
        self._inputs, self._outputs = {}, []

    def input(self, array):
        view = View.dense(Buffer(DType.of(array.dtype), array.size, Role.INPUT), array.shape)
        self._inputs[view.buffer] = array
        return view

    def output(self, dtype, shape):
        self._outputs.append(View.dense(Buffer(DType.of(dtype), int(np.prod(shape)), Role.OUTPUT), shape))
        return self._outputs[-1]

    def program(self):
        return Program(tuple(self.steps), tuple(self._inputs), tuple(view.buffer for view in self._outputs))

    def run(self, threads=1):
        outputs = [guarded(np.ones(view.shape, view.dtype.numpy)) for view in self._outputs]
        executable = CpuExecutable(codegen.compile_program(self.program(), chosen_isa(), threads), threads)
        executable((*map(guarded, self._inputs.values()), *outputs))
        return outputs


def kernel_names(model, builds, threads=1):
    """What the model's kernels are, without their tile sizes and the fills of halos."""
    return [name.split("_")[0] for name in full_kernel_names(model, builds, threads)]


def full_kernel_names(model, builds, threads=1):
    nnkiln.compile(model, threads=1, strict=True)
    isa = chosen_isa()
    program = codegen.prepare(builds[-1], isa, threads)
    records = codegen.generate_module(program, isa, threads)[1].kernels
    pairs = zip(program.kernels(), records, strict=True)
    return [record.name for kernel, record in pairs if kernel.reads()]
