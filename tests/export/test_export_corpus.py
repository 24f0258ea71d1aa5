"""The corpus's small models under QEMU: the numeric contract, and the limits on memory and instructions."""

import numpy as np
import pytest
from support import corpus
from support.firmware import installed
from support.layers import depthwise

import nnkiln
from nnkiln.export import export_model
from nnkiln.export.verification import verify
from nnkiln.tools.bench.samples import sample_inputs

pytestmark = pytest.mark.slow

TINY = corpus.cases(name for name, entry in corpus.MANIFEST.items() if entry["tiny"])
# The most bytes of arena, and the most instructions on a Cortex-M4. An M55 may take a third of those.
MLPERF = {
    "tiny_kws_int8": (10_560, 4_000_000),
    "tiny_vww_int8": (37_032, 7_500_000),
    "tiny_ic_int8": (34_064, 14_000_000),
    "tiny_ad_int8": (768, 400_000),
}
LEAST_BYTES = {"tiny_kws_int8": 6000, "tiny_vww_int8": 32_000, "tiny_ic_int8": 16_000}
# Input, output sequence and state take 1.4 and 5.4 KB. The gates of all 28 steps at once would take 9 KB more.
LSTMS = {"mnist_lstm_int8": (2_500, np.inf), "mnist_lstm_f32": (6_500, np.inf)}
OTHERS = [
    "cortex-m0plus",
    "cortex-m7",
    "cortex-m33",
    "cortex-m85",
    "rv32",
    "rv32f",
    "rv32v",
    "wasm32",
    "aarch64",
    "x86-64",
    "x86-64-v3",
]


def verified(name, target, **options):
    model, entry = nnkiln.load(corpus.path(name)), corpus.MANIFEST[name]
    package = export_model(model, target, **options)
    tensors = [end.tensor for end in package.inputs]
    inputs = [sample_inputs(tensors, seed) for seed in range(3 if entry["stateful"] else 2)]
    for answer in entry.get("known_answers", [])[:1]:
        inputs[0] = [corpus.known_input(answer, tensors[0].dtype.numpy).reshape(tensors[0].shape)]
    verdict = verify(package, model, inputs, board=installed(package.target))
    if entry["kind"] in ("int8", "uint8"):
        assert verdict.identical
    else:
        assert package.requantises == (entry["kind"] == "hybrid")
    return package, verdict


@pytest.mark.parametrize("scheme", ["float", "uint8"])
def test_a_depthwise_layer_keeps_the_contract_on_arm64(scheme):
    """Its kernel has strides in registers, and an export has no table of sizes to take them from."""
    model = depthwise(scheme, (1, 6, 9, 20), (1, 3, 3, 20))
    package = export_model(model, "aarch64")
    inputs = [sample_inputs([end.tensor for end in package.inputs], 0)]
    assert verify(package, model, inputs, board=installed(package.target)).identical or scheme == "float"


@pytest.mark.parametrize("target", ["cortex-m4", "cortex-m55"])
@pytest.mark.parametrize("name", TINY)
def test_tiny_models_keep_the_contract_and_the_limits(name, target):
    package, verdict = verified(name, target)
    assert package.firmware.stack_bytes <= 2048
    assert package.firmware.flash_bytes <= corpus.path(name).stat().st_size + 16 * 1024
    arena_bytes, instructions = (MLPERF | LSTMS).get(name, (np.inf, np.inf))
    assert package.arena_bytes <= arena_bytes
    assert 0 < verdict.instructions <= instructions / (3 if target == "cortex-m55" else 1)


@pytest.mark.parametrize("name", corpus.cases(LEAST_BYTES))
def test_the_least_arena_costs_little_time(name):
    package, verdict = verified(name, "cortex-m4", ram_bytes=0)
    assert package.arena_bytes <= LEAST_BYTES[name] and verdict.instructions <= 1.15 * MLPERF[name][1]


@pytest.mark.parametrize("name", corpus.cases(["tiny_vww_int8"]))
def test_a_streamed_picture_is_never_stored(name):
    assert verified(name, "cortex-m4", ram_bytes=16_000, stream_input=True)[0].arena_bytes <= 16_000


@pytest.mark.parametrize("target", [*OTHERS, "c"])
@pytest.mark.parametrize("name", corpus.cases(["tiny_kws_int8", "mnist_lstm_f32"]))
def test_a_sample_keeps_it_on_each_other_target(name, target):
    verified(name, target)


@pytest.mark.parametrize(
    "name", corpus.cases(["tiny_ic_int8", "wakeword_stream_int8", "dtln_hybrid", "mnist_lstm_int8"])
)
def test_more_keep_it_as_c_under_the_sanitizers(name):
    verified(name, "c")
