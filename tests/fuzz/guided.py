"""Coverage-guided fuzzing of the readers and the operators' checks, with atheris.

python -m fuzz.guided build/fuzz -max_total_time=600
"""

import contextlib
import os
import random
import sys
from pathlib import Path

os.environ["NNKILN_CACHE_MB"] = "0"

import atheris

with atheris.instrument_imports(include=["nnkiln"]):
    import nnkiln
    from nnkiln import ops
    from nnkiln.formats import metadata, nnpackage  # noqa: F401 (it would load later, without instruments)
    from nnkiln.graph.errors import filtered_warnings
    from nnkiln.runtime import Network  # noqa: F401

    list(ops.definitions())

from fuzz import models, seeds

_STARTING_FILES = 600


def check(contents):
    with contextlib.suppress(nnkiln.Error), filtered_warnings("error"):
        model = nnkiln.load(contents)
        metadata.read_metadata(model)
        nnkiln.compile(model, "reference")


def main():
    folder = Path(sys.argv[1])
    corpus = folder / "guided"
    if not corpus.exists():
        seeds.use(folder / "seeds")
        corpus.mkdir()
        for number in range(_STARTING_FILES):
            rng = random.Random(number)
            source = models.make(rng) if number % 2 else None
            (corpus / f"start-{number}").write_bytes(source if isinstance(source, bytes) else seeds.pick(rng)[0])
    atheris.Setup([sys.argv[0], str(corpus), f"-artifact_prefix={folder}/", "-timeout=60", *sys.argv[2:]], check)
    atheris.Fuzz()


main()
