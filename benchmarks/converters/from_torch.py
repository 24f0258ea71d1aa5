"""Writes the named files into a folder, as TFLite and as ONNX. `make_models.py` runs this with PyTorch installed.

The weights are timm/resnet18.a1_in1k, microsoft/resnet-50, sentence-transformers/all-MiniLM-L6-v2 and
openai/whisper-tiny, all Apache-2.0.
"""

import re
import sys
from pathlib import Path

import litert_torch
import torch
import transformers
from ai_edge_quantizer import quantizer, recipe
from huggingface_hub import hf_hub_download
from onnxruntime import quantization
from safetensors.torch import load_file

TOKENS = 128
CALIBRATION_IMAGES = 4

# From timm's names to those of transformers, whose ResNet spares us torchvision.
_RENAMES = (
    (r"^conv1\.", "resnet.embedder.embedder.convolution."),
    (r"^bn1\.", "resnet.embedder.embedder.normalization."),
    (r"^fc\.", "classifier.1."),
    (r"^layer(\d)\.", lambda match: f"resnet.encoder.stages.{int(match[1]) - 1}.layers."),
    (r"\.conv(\d)\.", lambda match: f".layer.{int(match[1]) - 1}.convolution."),
    (r"\.bn(\d)\.", lambda match: f".layer.{int(match[1]) - 1}.normalization."),
    (r"\.downsample\.0\.", ".shortcut.convolution."),
    (r"\.downsample\.1\.", ".shortcut.normalization."),
)


class FirstOutput(torch.nn.Module):
    def __init__(self, inner: torch.nn.Module) -> None:
        super().__init__()
        self.inner = inner

    def forward(self, *inputs: torch.Tensor) -> torch.Tensor:
        return self.inner(*inputs)[0]


def resnet18() -> torch.nn.Module:
    def renamed(name: str) -> str:
        for pattern, replacement in _RENAMES:
            name = re.sub(pattern, replacement, name)
        return name

    config = transformers.ResNetConfig(
        layer_type="basic", depths=[2, 2, 2, 2], hidden_sizes=[64, 128, 256, 512], num_labels=1000
    )
    model = transformers.ResNetForImageClassification(config)
    weights = load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors"))
    model.load_state_dict({renamed(name): value for name, value in weights.items()})
    return model


def resnet50() -> torch.nn.Module:
    return transformers.ResNetForImageClassification.from_pretrained("microsoft/resnet-50")


def images(count: int) -> torch.Tensor:
    """Seeded noise with both coarse and fine detail, in about the range of a normalised photograph."""
    generator = torch.Generator().manual_seed(0)
    octaves = (torch.randn(count, 3, size, size, generator=generator) for size in (4, 14, 56, 224))
    summed = sum(torch.nn.functional.interpolate(octave, 224, mode="bilinear") for octave in octaves)
    return (0.6 * summed).permute(0, 2, 3, 1).contiguous()


def module_of(network: str) -> tuple[torch.nn.Module, tuple[torch.Tensor, ...]]:
    """With sample inputs."""
    if network == "minilm_128":
        name = "sentence-transformers/all-MiniLM-L6-v2"
        model = FirstOutput(transformers.AutoModel.from_pretrained(name, attn_implementation="eager"))
        inputs = torch.zeros(1, TOKENS, dtype=torch.int32), torch.ones(1, TOKENS, dtype=torch.int32)  # ids and mask
    elif network == "whisper_encoder":
        whole = transformers.WhisperModel.from_pretrained("openai/whisper-tiny", attn_implementation="eager")
        model, inputs = FirstOutput(whole.encoder), (torch.zeros(1, 80, 3000),)
    else:
        classifier = FirstOutput({"resnet18": resnet18, "resnet50": resnet50}[network]())
        model, inputs = litert_torch.to_channel_last_io(classifier, args=[0]), (images(1),)
    return model.eval(), inputs


def write_float(network: str, path: Path) -> None:
    model, inputs = module_of(network)
    names = [f"args_{number}" for number in range(len(inputs))]
    torch.onnx.export(model, inputs, path.with_suffix(".onnx"), input_names=names, dynamo=False)
    litert_torch.convert(model, inputs).export(str(path))


class Samples(quantization.CalibrationDataReader):
    def __init__(self, samples: list[dict[str, object]]) -> None:
        self._left = iter(samples)

    def get_next(self) -> dict[str, object] | None:
        return next(self._left, None)


def write_int8_onnx(float_path: Path, path: Path, samples: list[dict[str, object]]) -> None:
    """With unsigned activations, which is the quickest form on x86."""
    quantization.quant_pre_process(float_path, path, skip_symbolic_shape=True)
    quantization.quantize_static(
        path, path, Samples(samples), per_channel=True, activation_type=quantization.QuantType.QUInt8
    )


def write_int8(float_path: Path, path: Path) -> None:
    samples = [{"args_0": image[None].numpy()} for image in images(CALIBRATION_IMAGES)]
    write_int8_onnx(float_path.with_suffix(".onnx"), path.with_suffix(".onnx"), samples)
    tool = quantizer.Quantizer(str(float_path), recipe.static_wi8_ai8())
    tool.quantize(tool.calibrate({"serving_default": samples})).export_model(str(path))


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    for wanted in sys.argv[2:]:
        network, kind = wanted.rsplit("_", 1)
        float_path = folder / f"{network}_f32.tflite"
        if not float_path.exists():
            write_float(network, float_path)
        if kind == "int8":
            write_int8(float_path, folder / f"{wanted}.tflite")
