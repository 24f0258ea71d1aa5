"""Random chains in which views of views meet the kernels that read them and the fusion that removes copies."""

import numpy as np
import pytest
from support import check, f32, i8, model_of
from support.chains import Steps
from support.flow import graph

MOST_ELEMENTS = 3000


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
