"""Random chains in which views of views meet the kernels that read them and the fusion that removes copies."""

from dataclasses import replace

import numpy as np
import pytest
from support import check, f32, i8, i32, model_of, weights
from support.flow import graph, ints

MOST_ELEMENTS = 3000


class Steps:
    """Each public method takes a tensor of rank 4 and gives another."""

    def __init__(self, builder, rng):
        self.builder, self.rng = builder, rng

    def _apply(self, name, x, *operands, **options):
        return self.builder.apply(name, x, *(ints(self.builder, operand) for operand in operands), **options)

    def _shape(self, x):
        return np.array(self.builder.tensors[x].shape)

    def _axis(self):
        return int(self.rng.integers(4))

    def transpose(self, x):
        return self._apply("TRANSPOSE", x, self.rng.permutation(4))

    def reshape(self, x):
        return self._apply("RESHAPE", x, self.rng.permutation(self._shape(x)))

    def slice(self, x):
        steps = self.rng.choice([1, 1, 1, 2, -1, -2], 4)
        begin = self.rng.integers(0, self._shape(x) // 3 + 1)
        return self._apply("STRIDED_SLICE", x, np.where(steps > 0, begin, -1 - begin), [0] * 4, steps, end_mask=15)

    def pad(self, x):
        return self._apply("PAD", x, self.rng.integers(0, 3, (4, 2)) * [[0], [1], [1], [self.rng.integers(2)]])

    def mirror(self, x):
        return self._apply("MIRROR_PAD", x, self.rng.integers(0, 2, (4, 2)), mode="SYMMETRIC")

    def broadcast(self, x):
        result = self._apply("BROADCAST_TO", x, np.where(self._shape(x) == 1, 3, self._shape(x)))
        self.builder.operators[-1] = replace(self.builder.operators[-1], version=2)  # LiteRT has no version 1
        return result

    def tile(self, x):
        return self._apply("TILE", x, 1 + np.eye(4)[self._axis()])

    def gather(self, x):
        axis = self._axis()
        return self._apply("GATHER", x, self.rng.integers(0, self._shape(x)[axis], self.rng.integers(1, 5)), axis=axis)

    def join(self, x):
        return self.builder.apply("CONCATENATION", self.add(x), x, axis=self._axis())

    def blocks(self, x):
        odd = self._shape(x)[1:3] % 2
        return self._apply(
            "SPACE_TO_DEPTH", self._apply("PAD", x, [[0, 0], [odd[0], 0], [0, odd[1]], [0, 0]]), block_size=2
        )

    def add(self, x):
        return self.builder.apply(
            "ADD", x, self._apply("REVERSE_V2", x, [self._axis()]), fused_activation_function="NONE"
        )

    def pool(self, x):
        window = {"filter_height": 2, "filter_width": 3, "stride_h": 1, "stride_w": 2, "padding": "SAME"}
        return self.builder.apply("MAX_POOL_2D", x, **window)

    def convolve(self, x):
        _, height, width, depth = self._shape(x).tolist()
        channels, is_float = int(self.rng.integers(1, 20)), self.builder.tensors[x].dtype.is_float
        shape = channels, min(height, 3), min(width, 2), depth
        kernel = f32(*shape, span=(-0.3, 0.3)) if is_float else i8(*shape, scale=1 / 512, span=(-127, 127))
        bias = f32(channels) if is_float else i32(channels, scale=1 / 8192)
        operands = (self.builder.add(weights(like)) for like in (kernel, bias))
        padding = str(self.rng.choice(["SAME", "VALID"]))
        return self.builder.apply("CONV_2D", x, *operands, stride_h=1, stride_w=1, padding=padding)


def random_chain(seed):
    rng = np.random.default_rng(seed)
    shape = rng.integers(1, [3, 7, 7, 20]).tolist()

    def build(builder, x):
        steps, tensors = Steps(builder, rng), [x]
        for name in rng.choice([name for name in vars(Steps) if not name.startswith("_")], 6):
            if builder.tensors[tensors[-1]].size < MOST_ELEMENTS:
                tensors.append(getattr(steps, name)(tensors[-1]))
        return {tensors[-1], tensors[rng.integers(1, len(tensors))]} if seed % 3 == 0 else tensors[-1]

    return model_of(graph([f32(*shape) if seed % 2 else i8(*shape, scale=1 / 16, zero_point=-9)], build))


@pytest.mark.parametrize("seed", range(40))
def test_chain(seed):
    check(random_chain(seed), seed=seed)
