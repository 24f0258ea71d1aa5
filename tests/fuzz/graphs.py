"""Valid graphs of random operators, with branches that part and meet, in LiteRT and on every back end.

Quantised graphs must give the same bytes everywhere, and float graphs must keep to the numeric contract, for which they
are also computed in float64. Each runs on noise and on one of the `signals` that noise hides faults behind. Half of
them run on general programs too, at their own sizes and at others.
"""

import os
import random
from contextlib import suppress
from dataclasses import replace
from functools import partial
from unittest import mock

import numpy as np
from support import i32, model_of, opencl, random_inputs, run_litert, signals, sizes, tensor, weights, wide
from support.chains import Chain, Steps
from support.flow import ints
from support.guard import guarded, guarded_garbage, hostile_arena
from support.layers import ACTIVATIONS, activations, bias_type, blanked, layer, window

import nnkiln
from nnkiln.backends.cpu import backend as cpu
from nnkiln.backends.cpu import runnable_isas, sharing
from nnkiln.backends.cpu.host import executable
from nnkiln.compiler.schedule import images
from nnkiln.export import export_model
from nnkiln.export.boards import board_for
from nnkiln.export.emulation import emulate
from nnkiln.formats import serialize
from nnkiln.graph import DType
from nnkiln.graph.errors import add_note
from nnkiln.runtime import general

SPARE_BYTES = 16 << 30  # an OpenCL driver reserves much that it never touches
OPENCL_EVERY = 200  # its compiler takes seconds
EXPORT_EVERY = 50
_EXPORTS = ("cortex-m4", "cortex-m55", "cortex-m4", "cortex-m55", "cortex-m0plus", "rv32f", "c", "aarch64")
_MOST_ELEMENTS = 20_000
_MOST_ON_A_BOARD = 100_000  # elements of a tensor
_ISAS = runnable_isas()
_MOVES = [name for name in vars(Steps) if not name.startswith("_") and name not in ("convolve", "add")]


class RandomGraph(Chain):
    """Each operator reads one of the last few tensors, and any other operand that it finds in the graph."""

    def __init__(self, rng):
        super().__init__(lambda *choices: rng.choice(choices), (1, 0.5, 3))
        self.rng, self.steps = rng, Steps(self.builder, np.random.default_rng(rng.getrandbits(32)))
        self._decay = rng.choice((0, 0, 0.6))
        if (start := rng.random()) < 0.1:
            self._start_with_a_large_layer()
        elif start < 0.16:
            self._start_with_a_long_axis()
        self.values = [self.last]
        kinds = [self.conv, self.depthwise, self.fully_connected, self.pool, self.pad, self.residual, self.reduce]
        kinds += [self.transposed_conv, self.resize, self.softmax, self.matmul, self.split, self.concatenate]
        kinds += [self.add_chosen_row]
        kinds += [self.binary, self.unary, self.move] * 4
        if self._decay:  # so that dead channels have somewhere to go
            kinds += [self.conv, self.conv, self.depthwise, self.fully_connected] * 4
        for _ in range(rng.choice((2, 2, 2, 3, 3, 4, 6)) + bool(self._decay)):
            self.last = self.pick(*[self.values[-1]] * 4, *self.values[-3:])
            if self.x.size < _MOST_ELEMENTS or len(self.values) == 1:
                self.pick(*kinds)()
                self.values.append(self.last)

    def model(self):
        read = {number for operator in self.builder.operators for number in operator.inputs}
        outputs = [number for number in self.values[1:] if number not in read or self.rng.random() < 0.1]
        return model_of(self.builder.finish(*dict.fromkeys(outputs)))

    def thinned(self, w, axis):
        """As training leaves weights: with dead filters, with dead inputs, or pruned one by one."""
        data = np.random.default_rng(self.rng.getrandbits(32))
        for along in (axis, -1):
            if self.rng.random() < self._decay:
                w = blanked(w, (slice(None),) * (along % w.rank) + (data.random(w.shape[along]) < self.pick(0.6, 0.9),))
        return blanked(w, data.random(w.shape) < self.pick(0.7, 0.9, 0.97)) if self.rng.random() < 0.15 else w

    def _start_with_a_large_layer(self):
        """Wide and deep enough for Winograd's bands, paired steps and byte products."""
        pick, (number,) = self.pick, self.builder.inputs
        taps, depth = pick((3, 16), (3, 24), (3, 32), (1, 128), (1, 208))
        shape = 1, pick(4, 7, 8, 11, 14), pick(8, 33, 40) if taps > 1 else pick(2, 5, 9), depth
        self.builder.tensors[number] = self.x.with_shape(shape)
        self.weighted("CONV_2D", (pick(16, 33, 64), taps, taps, depth), 0, window(activation=pick(*ACTIVATIONS)))

    def _start_with_a_long_axis(self):
        """Long enough for a float sum to drift, and for an int16 one to pass 32 bits."""
        pick, (number,), axis = self.pick, self.builder.inputs, self.pick(1, 2, 3)
        shape = [1, pick(1, 2), pick(1, 3), pick(1, 3, 16)]
        shape[axis] = pick(600, 5003, 20_000, 70_001) // (4 if shape[3] == 16 and axis < 3 else 1)
        self.builder.tensors[number] = self.x.with_shape(tuple(shape))
        if axis == 3 and pick(True, False):
            self.weighted("FULLY_CONNECTED", (pick(1, 5, 17), shape[3]), 0, {"keep_num_dims": True})
        else:
            self.apply("MEAN", ints(self.builder, [axis]), like=self._result(), keep_dims=True)

    def add_chosen_row(self):
        """Of a constant table, by an index that is known only at run time."""
        table = weights(self._result().with_shape((3, self.x.shape[3])), self.last)
        index = self.builder.input(i32(1, 1, 1, span=(0, 2)))
        row = self.builder.apply("GATHER", self.builder.add(table), index, like=replace(table, data=None), axis=0)
        self.apply("ADD", row, like=self._result(), pot_scale_int16=False)

    def _result(self):
        return activations(self.dtype, reach=self.rng.uniform(1, 8), zero_point=self.zero_point())

    def _fixed_range(self, least):
        """The quantisation that LiteRT demands of a result between `least` and 1."""
        if self.dtype.is_float:
            return self.x
        if self.dtype.bits == 16:
            return tensor(self.dtype, scale=2**-15)
        return tensor(self.dtype, scale=(1 - least) / 256, zero_point=self.dtype.limits[0] - 128 * least)

    def _partner(self, fits, shape):
        """An earlier tensor that `fits`, or else a new constant or input of `shape`."""
        if (earlier := [n for n in self.values if fits(self.builder.tensors[n])]) and self.rng.random() < 0.7:
            return self.pick(*earlier)
        like = self._result().with_shape(tuple(shape))
        return self.builder.add(weights(like, self.last)) if self.pick(True, False) else self.builder.input(like)

    def move(self):
        name = self.pick(*_MOVES)
        self.last = getattr(self.steps, "transpose" if name in _LACKING.get(self.dtype, ()) else name)(self.last)

    def unary(self):
        name = self.pick("RELU", "RELU6", "LEAKY_RELU", "LOGISTIC", "TANH", "HARD_SWISH", "ABS", "QUANTIZE", "GELU")
        if self.dtype.is_float and name == "QUANTIZE":
            name = self.pick("NEG", "ELU", "SIN")
        like = {"LOGISTIC": self._fixed_range(0), "TANH": self._fixed_range(-1)}.get(name, self._result())
        if name in _LACKING.get(self.dtype, ()):
            name = "RELU"
        self.apply(name, like=like, **({"alpha": self.pick(0.1, 0.3)} if name == "LEAKY_RELU" else {}))

    def binary(self):
        name, shape = self.pick("ADD", "ADD", "SUB", "MUL", "MUL", "MAXIMUM", "MINIMUM"), self.x.shape
        narrower = [self.pick(size, size, 1) for size in shape][self.pick(0, 0, 1, 3) :]
        other = self._partner(lambda t: all(n in (1, m) for n, m in zip(t.shape, shape, strict=True)), narrower)
        if name in ("MAXIMUM", "MINIMUM"):
            self.apply(name, other if self.builder.tensors[other].quantization == self.x.quantization else self.last)
            return
        options = {} if name == "MUL" else {"pot_scale_int16": False}
        self.last, other = self.rng.sample([self.last, other], 2)
        self.apply(name, other, like=self._result(), fused_activation_function=self.pick(*ACTIVATIONS), **options)

    def reduce(self):
        name = self.pick("MEAN", "MEAN", "REDUCE_MAX", "REDUCE_MIN")
        axes = ints(self.builder, self.pick([1, 2], [1, 2], [3], [1], [2], [0, 3]))
        self.apply(name, axes, like=self._result() if name == "MEAN" else None, keep_dims=True)

    def softmax(self):
        self.apply("SOFTMAX", like=self._fixed_range(0), beta=self.pick(1.0, 0.5))

    def resize(self):
        size = ints(self.builder, [self.pick(2 * n, n + 1, n // 2 + 1) for n in self.x.shape[1:3]])
        mode = self.pick({}, {"align_corners": True}, {"half_pixel_centers": True})
        self.apply(self.pick("RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR"), size, **mode)

    def split(self):
        axis = self.pick(1, 2, 3)
        count = next((n for n in (2, 3) if self.x.shape[axis] % n == 0), 1)
        operands = [ints(self.builder, axis), self.last]
        *others, self.last = self.builder.apply_many("SPLIT", operands, [self.x] * count, num_splits=count)
        self.values += others

    def concatenate(self):
        axis, x = self.pick(3, 3, 1, 2), self.x
        tensors = self.builder.tensors

        def rest(t):
            return t.shape[:axis], t.shape[axis + 1 :], t.quantization

        fitting = [number for number in self.values if rest(tensors[number]) == rest(x)]
        self.apply("CONCATENATION", *self.rng.choices(fitting, k=self.pick(1, 2)), axis=axis)

    def matmul(self):
        if self.dtype is DType.UINT8:
            return self.fully_connected()
        adjoint, (*batch, _, depth) = self.pick(True, False), self.x.shape
        shape = [*self.pick(batch, [1, 1]), *[depth, self.pick(1, 5, 16, 19)][:: -1 if adjoint else 1]]
        other = self._partner(lambda t: adjoint and t.shape == self.x.shape, shape)
        return self.apply("BATCH_MATMUL", other, like=activations(self.dtype, reach=2 * depth**0.5), adj_y=adjoint)

    def transposed_conv(self):
        batch, height, width, depth = self.x.shape
        taps, stride, channels = self.pick(2, 3, 4), self.pick(1, 2, 2), self.pick(1, 3, 8, 17)
        zero_points = 0, self.zero_point() if self.dtype is DType.UINT8 else 0, self.zero_point()
        _, w, bias, y = layer(self.scheme, self.x, (channels, taps, taps, depth), zero_points=zero_points)
        size = ints(self.builder, [batch, height * stride, width * stride, channels])
        operands = size, self.builder.add(w), self.last, self.builder.add(bias)
        options = window("SAME", (stride, stride), None) | bias_type(bias)
        self.last = self.builder.apply("TRANSPOSE_CONV", *operands, like=y, **options)
        self.builder.operators[-1] = replace(self.builder.operators[-1], version=3)


# In LiteRT. It does have an int16 GELU, but fills its table with the C library's roundings.
_LACKING = {DType.INT16: ("HARD_SWISH", "GELU", "blocks"), DType.UINT8: ("ABS",)}


def target(number):
    rng = random.Random(number)
    os.environ["NNKILN_ISA"] = rng.choice(_ISAS) if rng.random() < 0.3 else _ISAS[0]
    model = RandomGraph(rng).model()
    contents, data = serialize(model), np.random.default_rng(number)
    reference, main, kind = nnkiln.compile(contents, "reference"), model.subgraphs[0], rng.choice(signals.KINDS)
    noise, other = random_inputs(model, data), random_inputs(model, data)
    other[0] = signals.signal(kind, main.tensors[main.inputs[0]], data, reach=2)
    cases = [Case(model, name, inputs, reference.run(*inputs)) for name, inputs in (("noise", noise), (kind, other))]
    for case in cases:
        case.compare_with_litert(run_litert(contents, case.inputs))

    def run_on(who, make, cases):
        with (
            mock.patch.object(executable, "aligned_zeros", hostile_arena),
            mock.patch.object(cpu, "allowed_cores", lambda: 64),
            mock.patch.object(cpu, "cache_bytes", lambda: 1 << 20 if number % 3 else 64),  # for chains and loops
            mock.patch.multiple(images, _LEAST_BYTES_FOR_A_THREAD=0, _COST_OF_A_COPY=0, _weight_bytes=lambda _: 0),
            mock.patch.object(sharing, "CYCLES_WORTH_WAKING", 0),
            mock.patch.object(general, "give_up", sizes.give_up_loudly),
        ):
            network = make(rng.choice((1, 1, 2, 2, 3, 4, 8)))
            for case in cases:
                garbage = list(map(guarded_garbage, case.expected))
                case.compare(network.run(*map(guarded, case.inputs), out=garbage), who)

    run_on("cpu", partial(nnkiln.compile, contents, "cpu", strict=True), cases)
    if number % 2:
        run_on("a general program", partial(sizes.general_network, contents), _resized(model, reference, noise, data))
    if number % OPENCL_EVERY == OPENCL_EVERY - 1 and opencl.works():
        run_on("opencl", partial(nnkiln.compile, contents, "opencl", strict=True), cases)
        on_device = partial(sizes.general_network, contents, backend="opencl")
        run_on("a general program on opencl", on_device, _resized(model, reference, noise, data))
        return "agreed, also on OpenCL"
    if number % EXPORT_EVERY == EXPORT_EVERY // 2 and _run_exported(model, rng.choice(_EXPORTS), cases):
        return "agreed, also as an export"
    return "agreed"


def _resized(model, reference, inputs, rng):
    """The cases at whichever other sizes the graph takes."""
    for resized in sizes.variations(inputs, rng, count=8):
        with suppress(nnkiln.InputError, nnkiln.ExecutionError):  # such as a constant index that no longer fits
            expected = reference.run(*resized)
            if resized[0].size or all(np.isfinite(y).all() for y in expected):  # the mean of nothing is NaN
                yield Case(model, f"noise of {[x.shape for x in resized]}", resized, expected)


def _run_exported(model, name, cases):
    """False if the target's compiler or its emulator is missing, or the board is too small."""
    package = export_model(model, name)
    board = board_for(package.target)
    if board.missing_tools() or max(tensor.size for tensor in model.subgraphs[0].tensors) > _MOST_ON_A_BOARD:
        return False
    for runs in emulate(package, board, [case.inputs for case in cases]):
        for run, case in zip(runs, cases, strict=True):
            assert run.status == 0
            case.compare(run.outputs, name)
    return True


class Case:
    """Inputs, with what the reference gives for them."""

    def __init__(self, model, kind, inputs, expected):
        self.model, self.kind, self.inputs, self.expected = model, kind, inputs, expected
        self.exact = wide.run_in_float64(model, inputs) if expected[0].dtype.kind == "f" else expected

    def compare(self, results, who):
        self._compare(results, self.expected, f"{who} against the reference")

    def compare_with_litert(self, results):
        """Its int16 MEAN overflows over a long axis, which `tests/ops/test_overflow.py` covers."""
        main = self.model.subgraphs[0]
        first, source = main.operators[0], main.tensors[main.inputs[0]]
        if first.name != "MEAN" or source.dtype is not DType.INT16 or max(source.shape) < 1 << 16:
            self._compare(self.expected, results, "the reference against LiteRT")

    def _compare(self, results, yardsticks, what):
        for position, (result, wanted, exact) in enumerate(zip(results, yardsticks, self.exact, strict=True)):
            assert (result.dtype, result.shape) == (wanted.dtype, wanted.shape), what
            if not wanted.size:
                continue
            # An output may be near zero as a whole, yet carry the rounding errors of terms near one.
            holds = (
                wide.excess(result, wanted, exact, 0.1) <= 1 if wanted.dtype.kind == "f" else (result == wanted).all()
            )
            if not holds:
                names = " ".join(operator.name for operator in self.model.subgraphs[0].operators)
                distance = wide.distance(result, wanted)
                error = AssertionError(f"{wanted.dtype} output {position} is off by {distance:g} after {names}")
                add_note(error, f"({what}, on {self.kind})")
                raise error
