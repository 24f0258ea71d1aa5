"""Makes what `language.py` and `language_quality.py` need: SmolLM2-135M as bundles and as GGUF, and the peers.

    python benchmarks/make_language_models.py [FOLDER]

The exporter and the peers each get a virtual environment. llama.cpp is built from source, since its wheels are not made
for this CPU. Where that has AMX, set CC and CXX to GCC 14 or later: GCC 12.2 drops the tiles' set-up, and llama.cpp
crashes. That and the exports take about a quarter of an hour. Files that are already there are kept.
"""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

from make_models import CONVERTERS, DEFAULT_FOLDER, HERE, Converter, environment_for

STEM = "smollm2_135m"
EXPORTER = CONVERTERS[0]
PEERS = Converter("peers", ("litert-lm-api==0.20.1", "--no-binary=llama-cpp-python", "llama-cpp-python==0.3.38"), ())


def python_of(converter: Converter, folder: Path) -> Path:
    return folder / ".venvs" / converter.name / "bin/python"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", nargs="?", type=Path, default=DEFAULT_FOLDER)
    folder = parser.parse_args().folder
    folder.mkdir(parents=True, exist_ok=True)
    try:
        exporter, peers = (environment_for(each, python_of(each, folder).parents[1]) for each in (EXPORTER, PEERS))
        for python, script, last, *arguments in (
            (exporter, "from_language.py", f"{STEM}_int4_4096.litertlm"),
            (exporter, "from_language_shapes.py", "tiny_gemma_ring_float.litertlm"),
            (peers, "to_gguf.py", f"{STEM}_int4.gguf", folder / STEM, exporter),
        ):
            if not (folder / last).exists():
                with tempfile.TemporaryDirectory(dir=folder) as draft:  # so that an interrupted run leaves no half
                    subprocess.run([python, HERE / "converters" / script, draft, *arguments], check=True)
                    for made in sorted(Path(draft).iterdir(), key=lambda path: path.name == last):
                        if not (folder / made.name).exists():
                            made.replace(folder / made.name)
    except subprocess.CalledProcessError as error:
        sys.exit(f"failed: {' '.join(map(str, error.cmd))}")


if __name__ == "__main__":
    main()
