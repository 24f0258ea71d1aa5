"""Makes the benchmark's larger models: ResNet-18 and -50 (float and int8), float MobileNetV2, MiniLM and
Whisper's encoder. Those from PyTorch are written for ONNX Runtime too.

    python benchmarks/make_models.py [FOLDER]

The converters want different versions of the same packages, so each gets a virtual environment of its own (3.5 GB in
all). Weights come from Hugging Face. Files that are already there are kept.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import venv
from dataclasses import dataclass
from pathlib import Path

from open_length import with_open_length

import nnkiln

HERE = Path(__file__).parent
DEFAULT_FOLDER = HERE / "models"


@dataclass(frozen=True)
class Converter:
    name: str
    requirements: tuple[str, ...]
    models: tuple[str, ...]


CONVERTERS = (
    Converter(
        "torch",
        ("torch==2.13.0", "litert-torch==0.10.0", "transformers", "onnx", "onnxruntime"),
        ("resnet18_f32", "resnet18_int8", "resnet50_f32", "resnet50_int8", "minilm_128_f32", "whisper_encoder_f32"),
    ),
    Converter("tensorflow", ("tensorflow-cpu==2.22.0",), ("mobilenet_v2_224_f32",)),
)


def environment_for(converter: Converter, folder: Path) -> Path:
    """The Python of a virtual environment that has the converter's packages."""
    python = folder / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
    if not python.exists():
        venv.create(folder, with_pip=True)
    subprocess.run([python, "-m", "pip", "install", "--quiet", *converter.requirements], check=True)
    return python


def make(converter: Converter, folder: Path, environments: Path) -> None:
    missing = [name for name in converter.models if not (folder / f"{name}.tflite").exists()]
    if not missing:
        return
    print(f"making {', '.join(missing)} with {converter.name}", flush=True)
    python = environment_for(converter, environments / converter.name)
    with tempfile.TemporaryDirectory(dir=folder) as draft:  # so that an interrupted run leaves no half of a file
        subprocess.run([python, HERE / "converters" / f"from_{converter.name}.py", draft, *missing], check=True)
        for path in sorted(path for name in missing for path in Path(draft).glob(f"{name}.*")):  # .tflite comes last
            path.replace(folder / path.name)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", nargs="?", type=Path, default=DEFAULT_FOLDER)
    parser.add_argument("--environments", type=Path, help="where to keep the environments (default: FOLDER/.venvs)")
    arguments = parser.parse_args()
    arguments.folder.mkdir(parents=True, exist_ok=True)
    try:
        for converter in CONVERTERS:
            make(converter, arguments.folder, arguments.environments or arguments.folder / ".venvs")
    except subprocess.CalledProcessError as error:
        sys.exit(f"failed: {' '.join(map(str, error.cmd))}")
    fixed = nnkiln.load(arguments.folder / "minilm_128_f32.tflite")
    nnkiln.save(with_open_length(fixed), arguments.folder / "minilm_open_f32.tflite")


if __name__ == "__main__":
    main()
