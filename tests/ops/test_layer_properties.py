"""Random layers and short chains of them: LiteRT against the reference against each instruction set that runs here."""

import numpy as np
import pytest
import support
from hypothesis import HealthCheck, Phase, given, note, seed, settings
from hypothesis.strategies import data, sampled_from
from support import check, const, model_of, single_op, tensor
from support.chains import Chain

from nnkiln.backends.cpu import runnable_isas
from nnkiln.graph import DType

pytestmark = pytest.mark.slow

EXAMPLES = 30


@pytest.fixture(params=runnable_isas())
def isa(request, monkeypatch):
    monkeypatch.setenv("NNKILN_ISA", request.param)
    return request.param


def for_examples(count, isa, test):
    """Call `test(pick)` on `count` examples, which are the same in each run, and differ between instruction sets."""

    @seed(isa)
    @settings(
        max_examples=count,
        database=None,
        deadline=None,
        suppress_health_check=list(HealthCheck),
        phases=[Phase.generate, Phase.shrink],
    )
    @given(data())
    def run(source):
        test(lambda *choices: source.draw(sampled_from(choices)))

    run()


def test_single_layers(isa):
    def test(pick):
        chain = Chain(pick, (1, 1, 0.3, 4, 1e-4, 3e3), constant=pick(True, True, True, False), note=note)
        pick(chain.conv, chain.conv, chain.depthwise, chain.fully_connected, chain.pool)()
        check(model_of(chain.builder.finish(chain.last)))

    for_examples(2 * EXAMPLES, isa, test)


def test_chains(isa):
    def test(pick):
        chain, outputs = Chain(pick, (1, 0.5, 3), note=note), []
        for _ in range(pick(2, 3, 4)):
            outputs += pick([], [], [], [chain.last])  # a tensor in the middle may be an output as well
            pick(chain.conv, chain.depthwise, chain.fully_connected, chain.pool, chain.pad, chain.residual)()
        check(model_of(chain.builder.finish(*outputs, chain.last)), atol=1e-4)  # the contract for a whole model

    for_examples(EXAMPLES, isa, test)


def test_sums_at_rounding_ties(isa):
    """Each channel's sums run through 256 consecutive values around a tie, or through 256 ties, of either sign."""

    def test(pick):
        name = pick("CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED")
        dtype, bias_dtype = pick((DType.INT8, DType.INT32), (DType.INT8, DType.INT32), (DType.INT16, DType.INT64))
        channels, rng = pick(1, 8, 19, 32), np.random.default_rng(pick(*range(64)))
        shifts = rng.integers(*pick((0, 4), (2, 12), (-3, 3), (10, 24), (20, 31)), channels)
        factors = (
            2.0**-shifts * rng.choice(pick([1], [1, 1.5, 1.25], [1 - 2**-24, 1 + 2**-23, 1 / 3]), channels)
        ).astype("f4")
        ties = (rng.integers(-40, 40, channels) + 0.5) / factors
        bias = const(np.rint(ties).clip(-(2**31) + 2**16, 2**31 - 2**16), tensor(bias_dtype, scale=factors))
        steps = np.minimum(np.where(rng.random(channels) < 0.5, 1, 2.0**shifts), 64)
        axis, shape = {"CONV_2D": (0, (-1, 1, 1, 1)), "DEPTHWISE_CONV_2D": (3, (1, 1, 1, -1))}.get(name, (0, (-1, 1)))
        w = const(np.ceil(steps).reshape(shape), tensor(DType.INT8, scale=factors, axis=axis))
        ramp = np.tile(np.arange(-128, 128).reshape(1, 16, 16, 1), channels if axis else 1)
        y = tensor(dtype, scale=1, zero_point=pick(0, -128, 127, 5) if dtype.bits == 8 else 0)
        options = {"fused_activation_function": pick("NONE", "RELU")}
        check(single_op(name, [support.given(ramp, tensor(dtype, scale=1)), w, bias], y, **options))

    for_examples(EXAMPLES, isa, test)
