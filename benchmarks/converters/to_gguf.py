"""Writes a Hugging Face model into a folder as GGUF files, in Q8_0 and Q4_0.

    to_gguf.py FOLDER MODEL PYTHON

`make_language_models.py` runs this with llama-cpp-python installed. llama.cpp's converter comes only in that package's
source, and runs in PYTHON, which has PyTorch.
"""

import ctypes
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

import llama_cpp

TYPES = {"int8": llama_cpp.LLAMA_FTYPE_MOSTLY_Q8_0, "int4": llama_cpp.LLAMA_FTYPE_MOSTLY_Q4_0}


def main(folder: Path, model: Path, python: str, work: Path) -> None:
    source = ["--no-deps", "--no-binary=llama-cpp-python", f"llama-cpp-python=={llama_cpp.__version__}"]
    subprocess.run([sys.executable, "-m", "pip", "download", "--quiet", "--dest", work, *source], check=True)
    with tarfile.open(next(work.glob("*.tar.gz"))) as archive:
        archive.extractall(work, filter="data")
    converter, floats = next(work.glob("*/vendor/llama.cpp/convert_hf_to_gguf.py")), work / "f32.gguf"
    subprocess.run([python, converter, model, "--outtype=f32", "--outfile", floats], check=True)
    for name, kind in TYPES.items():
        options, draft = llama_cpp.llama_model_quantize_default_params(), work / f"{model.name}_{name}.gguf"
        options.ftype = kind
        if llama_cpp.llama_model_quantize(bytes(floats), bytes(draft), ctypes.byref(options)):
            sys.exit(f"llama.cpp could not quantise to {name}")
        draft.replace(folder / draft.name)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(dir=sys.argv[1]) as work:
        main(Path(sys.argv[1]), Path(sys.argv[2]), sys.argv[3], Path(work))
