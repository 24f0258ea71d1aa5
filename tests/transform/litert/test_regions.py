"""Detectors from NNAPI in stock LiteRT, when they find many regions, one, or none."""

import numpy as np
import pytest
from nnapi.models import F32, I32, U8, Net, floats
from support.conversions import check_converted

from nnkiln.nnapi import OperandCode, OperandType

SLOW = pytest.mark.slow


class Detector(Net):
    """Proposes up to nine regions, as the least size allows, and takes their `features`."""

    def __init__(self, code):
        super().__init__()
        self.code, self.is_quantized = code, code is U8
        scale = {"scale": 1 / 16, "zero_point": 128} if self.is_quantized else {}
        maps = [self.input(code, 1, 3, 3, depth, **scale) for depth in (1, 4)]
        anchors = self.coordinates([[0, 0, 2, 2]], OperandCode.TENSOR_QUANT16_SYMM)
        self.sizes = self.coordinates([[6, 6]], OperandCode.TENSOR_QUANT16_ASYMM)
        settings = [anchors, self.sizes, 2.0, 2.0, -1, -1, 0.3, 1.0, False]
        _, self.boxes, self.batches = self.op("GENERATE_PROPOSALS", [*maps, *settings], *self.lists())
        self.features = self.aligned(self.boxes, self.batches)

    def reals(self, *dimensions):
        return OperandType(self.code, dimensions, *((1 / 64, 128) if self.is_quantized else ()))

    def places(self, *dimensions):
        eighths = OperandType(OperandCode.TENSOR_QUANT16_ASYMM, dimensions, 0.125)
        return eighths if self.is_quantized else self.reals(*dimensions)

    def lists(self):
        return self.reals(0), self.places(0, 4), OperandType(I32, [0])

    def coordinates(self, values, code):
        return self.constant(np.multiply(values, 8), code, 0.125) if self.is_quantized else np.float32(values)

    def weights(self, *shape):
        values = floats(*shape) / 4
        return self.constant(np.rint(values * 64 + 128), U8, 1 / 64, 128) if self.is_quantized else values

    def layer(self, name, x, shape, *options, dimensions=()):
        bias = self.constant(np.arange(shape[0]), I32, 1 / 4096) if self.is_quantized else floats(shape[0]) / 4
        return self.op(name, [x, self.weights(*shape), bias, *options], self.reals(*dimensions))

    def aligned(self, boxes, batches):
        settings = [2, 2, 1.0, 1.0, 2, 2, False]
        return self.op("ROI_ALIGN", [self.weights(1, 6, 6, 4), boxes, batches, *settings], self.reals(0, 2, 2, 4))

    def detections(self, classes, threshold):
        scores, deltas = (
            self.layer("FULLY_CONNECTED", self.features, (n, 16), 0, dimensions=(0, n)) for n in (classes, 4 * classes)
        )
        moving = [self.boxes, deltas, self.batches, self.sizes]
        moved = self.op("AXIS_ALIGNED_BBOX_TRANSFORM", moving, self.places(0, 4 * classes))
        settings = [threshold, -1, 0, 0.4, 1.0, -1.0]
        return self.op("BOX_WITH_NMS_LIMIT", [scores, moved, self.batches, *settings], *self.lists(), I32)

    def check(self, *outputs):
        counts = iter([0, 1, 9, 0])

        def inputs(rng):
            deltas = rng.uniform(-0.2, 0.2, (1, 3, 3, 4))
            deltas.reshape(9, 4)[next(counts) :, 2:] -= 7
            maps = rng.random((1, 3, 3, 1)), deltas
            return [np.uint8(np.rint(x * 16 + 128)) if self.is_quantized else np.float32(x) for x in maps]

        check_converted(self.finish(*outputs).to_graph(), inputs, runs=4, xnnpack_steps=int(self.is_quantized))


@pytest.mark.parametrize(
    ("code", "classes", "threshold"),
    [(F32, 2, -1.0), *(pytest.param(*case, marks=SLOW) for case in [(F32, 3, -1.0), (F32, 2, 9.0), (U8, 2, -1.0)])],
)
def test_a_whole_head(code, classes, threshold):
    net = Detector(code)
    detections = _, boxes, _, batches = net.detections(classes, threshold)
    upsampling = 0, 0, 0, 0, 2, 2, 0, False
    masks = net.layer("TRANSPOSE_CONV_2D", net.aligned(boxes, batches), (3, 2, 2, 4), *upsampling)
    net.check(*detections, masks)


@SLOW
@pytest.mark.parametrize(
    "head",
    [
        ("AVERAGE_POOL_2D", 2, 1, 1, 2, 2, 0),
        ("MAX_POOL_2D", 1, 1, 1, 2, 2, 0),
        ("CONV_2D", floats(3, 2, 2, 4), floats(3), 1, 1, 1, 1),
        ("DEPTHWISE_CONV_2D", floats(1, 2, 2, 4), floats(4), 1, 1, 1, 1, 0),
        ("TRANSPOSE_CONV_2D", floats(3, 3, 3, 4), floats(3), [0, 4, 4, 3], 1, 2, 2, 0, False),
        ("FULLY_CONNECTED", floats(3, 16), floats(3), 0),
        ("BATCH_MATMUL", floats(1, 1, 4, 3), False, False),
        ("RESIZE_BILINEAR", 3, 3),
        ("SOFTMAX", 1.0),
        ("LOCAL_RESPONSE_NORMALIZATION", 1, 1.0, 1.0, 0.5),
        ("MEAN", [1, 2], 0),
        ("MUL", ..., 0),
        ("CONCATENATION", ..., 3),
        ("RESHAPE", [-1, 16]),
        ("SLICE", [0, 1, 0, 1], [-1, 1, 2, 2]),
        ("DEPTH_TO_SPACE", 2),
        ("SPACE_TO_DEPTH", 2),
        ("MIRROR_PAD", [[0, 0], [1, 1], [0, 1], [0, 0]], 0),
        ("LOGISTIC",),
    ],
    ids=lambda head: head[0],
)
def test_an_operation_on_the_regions(head):
    net, (name, *others) = Detector(F32), head
    net.check(net.op(name, [net.features, *(net.features if x is ... else x for x in others)], F32))


def test_a_slice_that_an_input_leaves_empty():
    net = Net()
    model = net.finish(net.op("SLICE", [net.input(F32, 3, 2), [0, 0], net.input(I32, 2)], F32))
    counts = iter([0, 1, 0])
    check_converted(model.to_graph(), lambda _: [floats(3, 2), np.int32([next(counts), 1])], runs=3)
