"""Writes SmolLM2-135M-Instruct (Apache-2.0) into a folder, as bundles. `make_language_models.py` runs this.

The bundles are float, int8 by channel, and int4 in blocks of 32, with a cache of 1,024; and int4 with one of 4,096.
"""

import sys
import tempfile
from pathlib import Path

import litert_lm_builder as bundler
import transformers
from ai_edge_litert.tools import flatbuffer_utils
from ai_edge_quantizer import quantizer, recipe
from exporting import export
from litert_lm_builder.runtime.proto.executor_metadata_pb2 import ExecutorMetadata
from litert_lm_builder.runtime.proto.llm_metadata_pb2 import LlmMetadata

SOURCE, STEM = "HuggingFaceTB/SmolLM2-135M-Instruct", "smollm2_135m"
CACHE, LONG_CACHE = 1024, 4096


def pack(work: Path, model: Path, bundle: Path) -> None:
    """Another model, with the tokenizer and the settings that the exporter has left in `work`."""
    builder = bundler.LitertLmFileBuilder()
    builder.add_llm_metadata(str(work / "llm_metadata.pb"))
    builder.add_executor_metadata(str(work / "executor_metadata.pb"))
    builder.add_hf_tokenizer(str(work / "tokenizer.json"))
    builder.add_tflite_model(str(model), bundler.TfLiteModelType.PREFILL_DECODE)
    with bundle.open("wb") as stream:
        builder.build(stream)


def lengthen_cache(work: Path, path: Path) -> None:
    """Quicker than a second export. No other size of this model is CACHE, and no constant holds that."""
    model = flatbuffer_utils.read_model(str(path))
    for tensor in (tensor for subgraph in model.subgraphs for tensor in subgraph.tensors):
        tensor.shape = [
            LONG_CACHE if size == CACHE else size for size in ([] if tensor.shape is None else tensor.shape)
        ]
    flatbuffer_utils.write_model(model, str(work / "long.tflite"))
    settings = LlmMetadata.FromString((work / "llm_metadata.pb").read_bytes())
    executor = ExecutorMetadata.FromString((work / "executor_metadata.pb").read_bytes())
    settings.max_num_tokens = executor.llm_executor_metadata.max_history_size = LONG_CACHE
    for buffer in executor.llm_executor_metadata.state_buffers:
        buffer.maximum_sequence_length = LONG_CACHE
    (work / "llm_metadata.pb").write_bytes(settings.SerializeToString())
    (work / "executor_metadata.pb").write_bytes(executor.SerializeToString())


def derive(work: Path, folder: Path) -> None:
    pack(work, work / "model.tflite", folder / f"{STEM}_f32.litertlm")
    int4 = quantizer.Quantizer(str(work / "model.tflite"), recipe.dynamic_wi4b32_afp32())
    int4.quantize().export_model(str(work / "int4.tflite"))
    pack(work, work / "int4.tflite", folder / f"{STEM}_int4.litertlm")
    lengthen_cache(work, work / "int4.tflite")
    pack(work, work / "long.tflite", folder / f"{STEM}_int4_{LONG_CACHE}.litertlm")


def main(folder: Path) -> None:
    for kind in (transformers.AutoTokenizer, transformers.AutoModelForCausalLM):
        kind.from_pretrained(SOURCE).save_pretrained(folder / STEM)
    with tempfile.TemporaryDirectory(dir=folder) as work:
        export(str(folder / STEM), work, cache_length=CACHE, prefill_lengths=[128], keep_temporary_files=True)
        Path(work, "model.litertlm").replace(folder / f"{STEM}_int8.litertlm")
        derive(Path(work), folder)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
