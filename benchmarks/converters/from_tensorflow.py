"""Writes float MobileNetV2 into a folder. `make_models.py` runs this with TensorFlow installed.

The weights are seeded, not trained, which makes no difference to speed.
"""

import sys
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf


def mobilenet_v2() -> keras.Model:
    keras.utils.set_random_seed(0)
    model = keras.applications.MobileNetV2(weights=None, classifier_activation=None)
    # Without statistics from one batch, activations die away and any runtime would seem to agree with any other.
    for layer in model.layers:
        if isinstance(layer, keras.layers.BatchNormalization):
            layer.momentum = 0.0
    model(np.random.default_rng(0).uniform(-1, 1, (4, 224, 224, 3)).astype(np.float32), training=True)
    return model


if __name__ == "__main__":
    folder, name = sys.argv[1:]
    Path(folder, f"{name}.tflite").write_bytes(tf.lite.TFLiteConverter.from_keras_model(mobilenet_v2()).convert())
