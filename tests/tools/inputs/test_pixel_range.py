"""The range of a picture's pixels comes from the model's file, or else from the user. It is never guessed."""

import json
from dataclasses import replace

import numpy as np
import pytest
from support import const, f32, i8, i16, model_of, u8
from support.flow import graph

from nnkiln.graph import InputError, Operator, Subgraph
from nnkiln.tools.inputs.ports import ports_of
from nnkiln.tools.inputs.scaling import Scaling
from nnkiln.tools.inputs.values import from_pixels

SHAPE = (1, 2, 2, 3)
PIXELS = np.uint8([0, 0, 0, 51, 102, 153, 204, 1, 254, 255, 255, 255]).reshape(SHAPE)
IMAGENET = (PIXELS / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
YOLO = {"stride": 32, "task": "detect", "names": {0: "cat", 1: "dog"}}


def passing(tensor, **files):
    return replace(model_of(Subgraph((tensor,), (), (0,), (0,))), files=files)


def starting_with(*steps):
    def body(builder, x):
        for name, constant in steps:
            x = builder.apply(name, x, builder.constant(np.float32(constant)))
        return [x]

    return model_of(graph([f32(*SHAPE)], body))


def quantising(scale, zero_point):
    tensors = f32(*SHAPE), i8(*SHAPE, scale=scale, zero_point=zero_point)
    return model_of(Subgraph(tensors, (Operator("QUANTIZE", (0,), (1,)),), (0,), (1,)))


def halved_factor():
    tensors = f32(*SHAPE), const(np.float16([1 / 255])), f32(1), f32(*SHAPE)
    return model_of(Subgraph(tensors, (Operator("DEQUANTIZE", (1,), (2,)), Operator("MUL", (2, 0), (3,))), (0,), (3,)))


def fed(model):
    return from_pixels(PIXELS, ports_of(model).inputs[0], None, -1)[0]


@pytest.mark.parametrize(
    ("model", "expected"),
    [
        (passing(f32(*SHAPE), **{"metadata.json": json.dumps(YOLO).encode()}), PIXELS / 255),
        (passing(f32(*SHAPE), **{"temp_meta.txt": str(YOLO).encode()}), PIXELS / 255),
        (quantising(1 / 255, -128), PIXELS / 255),
        (quantising(2 / 255, -1), PIXELS / 127.5 - 1),
        (quantising(0.018658, -14), IMAGENET),
        (starting_with(("MUL", 1 / 255)), PIXELS),
        (starting_with(("DIV", 127.5), ("SUB", 1)), PIXELS),
        (starting_with(("SUB", 127.5)), PIXELS),
        (starting_with(("MUL", 2), ("SUB", 1)), PIXELS / 255),
        (starting_with(("SUB", [0.485, 0.456, 0.406]), ("DIV", [0.229, 0.224, 0.225])), PIXELS / 255),
        (halved_factor(), PIXELS),
        (passing(i8(*SHAPE, scale=1 / 255, zero_point=-128)), PIXELS - 128.0),
        (passing(u8(*SHAPE, scale=1 / 128, zero_point=128)), PIXELS),
        (passing(i8(*SHAPE, scale=0.018658, zero_point=-14)), np.rint(IMAGENET / 0.018658 - 14).clip(-128, 127)),
        (passing(u8(*SHAPE, scale=0.8, zero_point=0)), np.rint(PIXELS / np.float32(0.8).item()).clip(0, 255)),
        (passing(i16(*SHAPE, scale=1 / 128)), PIXELS * 128.0),
    ],
)
def test_where_the_file_tells(model, expected):
    np.testing.assert_allclose(fed(model), expected, atol=1e-5)


@pytest.mark.parametrize(
    "model",
    [
        passing(f32(*SHAPE)),
        passing(f32(*SHAPE), **{"metadata.json": b'{"names": ["cat"]}'}),
        passing(replace(f32(*SHAPE), calibration=(np.float32([0]), np.float32([255])))),  # as MobileNetV1, untruly
        starting_with(("MUL", 1)),
        starting_with(("MUL", 0.37), ("ADD", 0.1)),
        starting_with(("DIV", 0)),
        quantising(0.05, 3),
        passing(u8(*SHAPE, scale=0.012566, zero_point=131)),  # as EfficientNet-Lite
        passing(i8(*SHAPE, scale=1.0774, zero_point=-13)),  # Caffe's means, for which the channels are swapped too
        passing(i16(*SHAPE, scale=1 / 32767)),  # symmetric, from 0 to 1 as from -1 to 1
    ],
)
def test_otherwise_the_choices_are_named(model):
    with pytest.raises(InputError, match=r"--std 255 +for 0 to 1\n +--mean 127.5 --std 127.5 +for -1 to 1"):
        fed(model)


def test_the_flags_for_a_quantised_inputs_whole_range_give_the_pixels():
    model = passing(u8(*SHAPE, scale=0.012566, zero_point=131))
    with pytest.raises(InputError) as refusal:
        fed(model)
    _, mean, _, std, *_ = str(refusal.value).splitlines()[-1].split()
    scaling = Scaling((float(mean),), (float(std),), "")
    assert (from_pixels(PIXELS, ports_of(model).inputs[0], scaling, -1)[0] == PIXELS).all()
