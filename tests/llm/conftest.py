import pytest
from support import bundles
from support.decoders import Decoder

import nnkiln
from nnkiln.llm import decoder
from nnkiln.llm.sampling import Sampler
from nnkiln.runtime.engine import SharedCode

SMALL = Decoder(layers=1, cache=96)


@pytest.fixture(scope="session")
def small_code():
    return SharedCode(SMALL.model(), decoder.Settings(threads=1))


@pytest.fixture
def small(small_code, monkeypatch):
    """Opens a bundle of SMALL with some tokenizer and settings, or any other of that model. All share one compile."""
    monkeypatch.setattr(decoder, "SharedCode", lambda *_: small_code)

    def small(tokenizer=None, settings=None, contents=None):
        return nnkiln.LanguageModel(contents or bundles.language_bundle(SMALL, tokenizer, settings))

    small.shape = SMALL
    return small


@pytest.fixture(params=["hugging_face", "sentencepiece"])
def tokenizer(request):
    return getattr(bundles, request.param)()


@pytest.fixture
def script(monkeypatch):
    """A list of the tokens that any model is to pick next. An exception among them is raised."""
    tokens = []

    def pick(_, logits):
        if isinstance(token := tokens.pop(0), BaseException):
            raise token
        return token

    monkeypatch.setattr(Sampler, "__call__", pick)
    return tokens


@pytest.fixture
def steps(monkeypatch):
    """Gets the start and the tokens of each call of a signature."""
    calls, run = [], decoder._Step.run
    monkeypatch.setattr(decoder._Step, "run", lambda *given: (calls.append((given[3], given[2])), run(*given)))
    return calls
