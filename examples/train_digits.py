"""Trains the example network in NumPy, and writes it in float and in int8, with samples and its labels.

    pip install scikit-learn && python examples/train_digits.py

The data is "Optical Recognition of Handwritten Digits" by E. Alpaydin and C. Kaynak (1998), from the UCI Machine
Learning Repository, in the copy that scikit-learn ships: 1,797 digits of 8×8 pixels.

Every layer is a convolution without padding. The last two leave a single pixel, so they are saved as FULLY_CONNECTED.
"""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from PIL import Image
from sklearn.datasets import load_digits

import nnkiln
from nnkiln.graph import DType, Model, Quantization, Tensor
from nnkiln.ops.builder import GraphBuilder

FOLDER = Path(__file__).parent
LABELS = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"]
WEIGHT_SHAPES = [(16, 3, 3, 1), (32, 3, 3, 16), (48, 4, 4, 32), (10, 1, 1, 48)]  # out, height, width, in
HELD_OUT = 300
STEPS, BATCH, LEARNING_RATE, MOMENTUM = 4000, 32, 0.02, 0.9


@dataclass
class Layer:
    weights_ohwi: np.ndarray
    bias: np.ndarray

    def patches(self, x):
        """For each output pixel, the input that it sees: [batch, y, x, height, width, in]."""
        return np.moveaxis(sliding_window_view(x, self.weights_ohwi.shape[1:3], axis=(1, 2)), 3, -1)

    def forward(self, x):
        return np.tensordot(self.patches(x), self.weights_ohwi, ([3, 4, 5], [1, 2, 3])) + self.bias

    def backward(self, x, output_gradient):
        """The gradients of the input, the weights and the bias."""
        _, height, width, _ = output_gradient.shape
        input_gradient = np.zeros_like(x)
        for row, column in np.ndindex(self.weights_ohwi.shape[1:3]):
            tap = self.weights_ohwi[:, row, column]
            input_gradient[:, row : row + height, column : column + width] += output_gradient @ tap
        weight_gradient = np.tensordot(output_gradient, self.patches(x), ([0, 1, 2], [0, 1, 2]))
        return input_gradient, weight_gradient, output_gradient.sum(axis=(0, 1, 2))


def activations(layers, images):
    """Each layer's input, and then the logits. A ReLU follows every layer but the last."""
    values = [images]
    for layer in layers:
        output = layer.forward(values[-1])
        values.append(output if layer is layers[-1] else np.maximum(output, 0))
    return values


def jitter(images, random):
    """Move the pictures by a fraction of a pixel and add noise, as resizing a larger picture would."""
    for axis in (1, 2):
        shift = random.uniform(-0.5, 0.5, (len(images), 1, 1, 1))
        neighbour = np.where(shift > 0, np.roll(images, 1, axis), np.roll(images, -1, axis))
        images = images + np.abs(shift) * (neighbour - images)
    return images + random.normal(0, 0.05, images.shape)


def train(images, digits, random):
    """Gradient descent with momentum on the cross-entropy."""
    layers = [
        Layer(random.normal(0, np.sqrt(2 / np.prod(shape[1:])), shape), np.zeros(shape[0])) for shape in WEIGHT_SHAPES
    ]
    velocities = [(np.zeros_like(layer.weights_ohwi), np.zeros_like(layer.bias)) for layer in layers]
    for step in range(STEPS):
        chosen = random.integers(len(images), size=BATCH)
        *inputs, logits = activations(layers, jitter(images[chosen], random))
        odds = np.exp(logits - logits.max(axis=-1, keepdims=True))
        truth = np.eye(len(LABELS))[digits[chosen]].reshape(logits.shape)
        gradient = (odds / odds.sum(axis=-1, keepdims=True) - truth) / BATCH
        for layer, x, velocity in zip(layers[::-1], inputs[::-1], velocities[::-1], strict=True):
            gradient, *slopes = layer.backward(x, gradient)
            gradient *= x > 0
            for parameter, speed, slope in zip((layer.weights_ohwi, layer.bias), velocity, slopes, strict=True):
                speed[:] = MOMENTUM * speed + slope
                parameter -= LEARNING_RATE * (1 - step / STEPS) * speed
    return layers


def int8_tensor(name, shape, least, greatest):
    """A tensor whose 256 steps span the real values from `least` to `greatest`, zero among them."""
    least = min(least, 0)
    scale = (greatest - least) / 255
    return Tensor(name, DType.INT8, shape, Quantization.of(scale, round(-128 - least / scale)))


def quantize(layers, images):
    """The int8 model: weights with a scale for each output channel, activations with the range seen on `images`."""
    graph = GraphBuilder("digits")
    x = graph.input(int8_tensor("image", (1, 8, 8, 1), 0, 1))
    for layer, seen in zip(layers, activations(layers, images)[1:], strict=True):
        scales = np.abs(layer.weights_ohwi).max(axis=(1, 2, 3)) / 127
        weights = np.rint(layer.weights_ohwi / scales.reshape(-1, 1, 1, 1))
        if seen.shape[1] == 1:
            name, options, weights = "FULLY_CONNECTED", {}, weights.reshape(len(weights), -1)
        else:
            name, options = "CONV_2D", {"padding": "VALID", "stride_h": 1, "stride_w": 1}
        bias_scales = graph.tensors[x].scale * scales
        x = graph.apply(
            name,
            x,
            graph.constant(weights, DType.INT8, Quantization.of(scales)),
            graph.constant(np.rint(layer.bias / bias_scales), DType.INT32, Quantization.of(bias_scales)),
            like=int8_tensor("", (), seen.min(), seen.max()),
            fused_activation_function="NONE" if layer is layers[-1] else "RELU",
            **options,
        )
    probabilities = graph.apply("SOFTMAX", x, like=int8_tensor("", (), 0, 255 / 256), beta=1.0)
    graph.tensors[probabilities] = replace(graph.tensors[probabilities], name="probabilities")
    return Model((graph.finish(probabilities),), description="nnkiln's examples/train_digits.py")


def float_model(layers):
    """For `nnkiln quantize` to start from."""
    graph = GraphBuilder("digits")
    x = graph.input(Tensor("image", DType.FLOAT32, (1, 8, 8, 1)))
    for at, layer in enumerate(layers):
        weights = layer.weights_ohwi
        name, options = "CONV_2D", {"padding": "VALID", "stride_h": 1, "stride_w": 1}
        if at >= len(layers) - 2:
            name, options, weights = "FULLY_CONNECTED", {}, weights.reshape(len(weights), -1)
        constants = (graph.constant(values, DType.FLOAT32) for values in (weights, layer.bias))
        x = graph.apply(
            name, x, *constants, fused_activation_function="NONE" if layer is layers[-1] else "RELU", **options
        )
    probabilities = graph.apply("SOFTMAX", x, beta=1.0)
    graph.tensors[probabilities] = replace(graph.tensors[probabilities], name="probabilities")
    return Model((graph.finish(probabilities),), description="nnkiln's examples/train_digits.py")


def main():
    data = load_digits()
    pixels = np.rint(255 - data.images[..., None] * (255 / 16)).astype(np.uint8)  # dark ink on white paper
    images, digits = pixels[:-HELD_OUT] / 255, data.target[:-HELD_OUT]
    layers = train(images, digits, np.random.default_rng(0))
    model = quantize(layers, images)

    test_pixels, test_digits = pixels[-HELD_OUT:], data.target[-HELD_OUT:]
    (scores,) = nnkiln.compile(model, backend="reference").run((test_pixels.astype(int) - 128).astype(np.int8))
    print(f"the int8 model gets {np.sum(scores.argmax(axis=1) == test_digits)} of {HELD_OUT} held-out digits right")

    nnkiln.save(model, FOLDER / "digits_int8.tflite")
    nnkiln.save(float_model(layers), FOLDER / "digits_f32.tflite")
    np.save(FOLDER / "digits.npy", (test_pixels[:100] / 255).astype(np.float32))
    (FOLDER / "labels.txt").write_text("\n".join(LABELS) + "\n")
    first_seven = test_pixels[test_digits == 7][0, :, :, 0]
    Image.fromarray(first_seven).resize((64, 64), Image.Resampling.BICUBIC).save(FOLDER / "digit.png")


if __name__ == "__main__":
    main()
