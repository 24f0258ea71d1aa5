"""`LanguageModel` on a device: what it gives, and what crosses to the host."""

from dataclasses import replace

import numpy as np
import pytest
from support import bundles, opencl
from support.decoders import Decoder

import nnkiln
from nnkiln.backends.opencl import OpenClBackend
from nnkiln.backends.opencl.executable import OpenClExecutable
from nnkiln.graph import DType
from nnkiln.llm.model import decoder_of

pytestmark = pytest.mark.slow

IDS = np.random.default_rng(0).integers(384, size=40).tolist()


def assert_close(actual, expected, share=1e-4):
    np.testing.assert_allclose(actual, expected, rtol=0, atol=share * abs(expected).max())


def test_a_chat_keeps_its_cache_and_one_copy_of_the_weights_on_a_device_without_doubles(monkeypatch, traffic, built):
    shape = Decoder(4, 256, 4, 2, 64, 256, cache=512, prefills=(16,), weights=DType.INT4, block=32)
    opencl.pretend(monkeypatch, lambda device: opencl.without("cl_khr_fp64")(opencl.with_own_memory(device)))
    opencl.pretend(monkeypatch, lambda device: replace(device, buffer_bytes=1 << 20))  # half of the caches together
    model = nnkiln.LanguageModel(bundles.language_bundle(shape), backend="opencl", device=0)
    chat, cache_bytes = model.chat(), 2 * shape.layers * 4 * np.prod(shape.cache_shape("k", 0))
    "".join(chat.send("Hello there", max_tokens=2))
    assert {place.backend for engine in decoder_of(model).engines for place in engine.placement} == {"opencl"}
    assert len(built) == 2 and not any("double" in source for source in built)
    stored = sum(tensor.data.nbytes for tensor in shape.tensors.values() if tensor.dtype is DType.INT4)
    assert stored < sum(traffic.writes) < 1.3 * stored  # with their scales and the norms

    answer = chat.send("And a longer question", max_tokens=3)
    traffic.clear()
    "".join(answer)
    assert 0 < traffic.crossed < cache_bytes / 20  # mostly the prompt's mask
    assert_close(model.logits(IDS[:9]), shape.logits(IDS[:9])[-1], 0.1)  # each product rounds its input to 8 bits
    traffic.clear()
    model.logits(IDS[:10])
    assert 0 < traffic.crossed < cache_bytes / 100
    assert len(built) == 2


def test_a_ring_that_each_step_writes_anew_stays_on_the_device_too(traffic, monkeypatch):
    opencl.pretend(monkeypatch, opencl.with_shared_memory)  # a transfer's padding would outweigh these small caches
    shape = Decoder(layers=2, window=5, ring=6, cache=40, prefills=(4,), mask="bool", embedder=True)
    model, expected = nnkiln.LanguageModel(bundles.language_bundle(shape), backend="opencl"), shape.logits(IDS)
    for count in (1, 2, 14, 15, 7, 39):
        assert_close(model.logits(IDS[:count]), expected[count - 1])
    traffic.clear()
    assert_close(model.logits(IDS), expected[-1])
    assert traffic.crossed < 4 * np.prod(shape.cache_shape("k", 1))


def test_a_step_that_is_given_up_leaves_the_caches_that_it_writes_anew(monkeypatch):
    shape = Decoder(layers=1, window=5, ring=16, cache=16, prefills=(), width=16, inner=16)
    model = nnkiln.LanguageModel(bundles.language_bundle(shape), backend="opencl")
    model.logits(IDS[:3])

    def interrupted(executable, arguments):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(OpenClExecutable, "__call__", interrupted)
        model.logits(IDS[:4])
    assert_close(model.logits(IDS[:4]), shape.logits(IDS[:4])[-1])


@pytest.mark.filterwarnings("ignore::nnkiln.FallbackWarning")
def test_the_caches_follow_a_step_that_runs_partly_on_the_cpu(monkeypatch):
    shape = replace(Decoder(layers=1, cache=40), width=16, inner=16)
    monkeypatch.setattr(OpenClBackend, "obstacle", lambda _, node: "for this test" * (node.name == "LOGISTIC"))
    model, expected = nnkiln.LanguageModel(bundles.language_bundle(shape), backend="opencl"), shape.logits(IDS)
    for count in (9, 10, 20, 21):  # the prefill of a last layer has no LOGISTIC
        assert_close(model.logits(IDS[:count]), expected[count - 1])
    assert [step._region is None for step in decoder_of(model)._steps.values()] == [True, False]


def test_a_device_needs_its_back_end():
    with pytest.raises(nnkiln.InputError, match="for the opencl back end"):
        nnkiln.LanguageModel(b"", device=0)
