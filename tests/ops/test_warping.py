"""MediaPipe's crops by landmarks. LiteRT lacks them, so each case says what geometry demands."""

import math

import numpy as np
import pytest
from support import check, check_refused, f32, given, i32, single_op

CROP = {"output_height": 4, "output_width": 8}
AROUND = CROP | {
    "left_rotation_idx": 0,
    "right_rotation_idx": 1,
    "subset_idxs": [0, 1, 2],
    "scale_x": 1.0,
    "scale_y": 2.0,
}


def operator(name, inputs, version=2, **options):
    return single_op(f"CUSTOM:{name}", inputs, f32(), custom_options=options or b"", version=version)


def floats(values):
    return given(np.array(values, np.float32))


def affine(angle=0.0, scale=(1, 1), shift=(0, 0)):
    matrix, (cos, sin) = np.eye(4), (math.cos(angle), math.sin(angle))
    matrix[:2, :2], matrix[:2, 3] = np.array([[cos, -sin], [sin, cos]]) * scale, shift
    return matrix[None].astype(np.float32)


def moved(points, matrix):
    return points @ matrix[0, :2, :2].T + matrix[0, :2, 3]


@pytest.mark.parametrize("angle", [0, 0.5, -2.5])
@pytest.mark.parametrize("target", [0.0, math.pi / 2])
def test_the_matrix_takes_the_crop_to_the_landmarks(angle, target):
    """In the crop, the landmarks span its width and half its height. The last one is not among them."""
    matrix, first = affine(angle, (3, 0.5), (10, 20)), np.array([4, 1])
    inside = np.array([first, first + (np.array([0, 2]) if target else [4, 0]), [0, 3], [8, 2], [50, 50]])
    landmarks = np.column_stack([moved(inside, matrix), np.arange(5)])[None]
    options = AROUND | {"target_rotation_radians": target, "subset_idxs": [0, 1, 2, 3]}
    # The angle comes from coordinates in float32.
    check(operator("Landmarks2TransformMatrix", [floats(landmarks)], **options), expected=matrix, atol=1e-4)


@pytest.mark.parametrize("coordinates", [2, 3])
def test_landmarks_go_through_the_matrix_and_keep_their_depth(coordinates):
    matrix = affine(0.3, (2, 3), (5, -1))
    model = operator("TransformLandmarks", [f32(1, 7, coordinates), floats(matrix)])
    check(model, expected=lambda x, _: np.concatenate([moved(x[..., :2], matrix), x[..., 2:]], axis=-1))


def plane(x, y):
    """Bilinear sampling gives such an image exactly."""
    return np.stack([x + 10 * y + channel for channel in range(19)], axis=-1)[None].astype(np.float32)


@pytest.mark.parametrize("matrix", [affine(), affine(0.4, (0.7, 1.3), (1.1, -0.6)), affine(shift=(1e30, np.nan))])
def test_a_crop_samples_between_centres_and_is_zero_beyond_them(matrix):
    x, y = np.moveaxis(moved(np.moveaxis(np.indices((4, 8))[::-1], 0, -1) + 0.5, matrix) - 0.5, -1, 0)
    inside = (x >= 0) & (x <= 5) & (y >= 0) & (y <= 4)
    model = operator("TransformTensorBilinear", [given(plane(*np.indices((5, 6))[::-1])), floats(matrix)], **CROP)
    check(model, expected=np.where(inside[..., None], plane(x, y), np.float32(0)), atol=1e-4)  # values reach 60


def test_the_resampler_fades_to_zero_over_one_pixel():
    images = np.arange(1, 13).reshape(2, 2, 3, 1)
    places = [[[[0, 0], [0.5, 0.5], [2, 1]], [[-0.5, 0], [2.75, 1], [3, 0]]], [[[1, 0], [np.nan, 0], [0, -1]]] * 2]
    expected = np.float32([[[1, 3, 6], [0.5, 1.5, 0]], [[8, 0, 0]] * 2])[..., None]
    check(operator("Resampler", [floats(images), floats(places)], version=1), expected=expected)


@pytest.mark.parametrize(
    ("name", "inputs", "options", "message"),
    [
        ("Landmarks2TransformMatrix", [f32(1, 2, 3)], AROUND, "names a landmark that"),
        ("Landmarks2TransformMatrix", [f32(1, 3, 3)], AROUND | {"left_rotation_idx": -1}, "names a landmark that"),
        ("Landmarks2TransformMatrix", [f32(1, 3, 3)], AROUND | {"subset_idxs": "abc"}, "not a FlexBuffer map"),
        ("Landmarks2TransformMatrix", [f32(1, 3, 3)], CROP, "names no landmarks"),
        ("Landmarks2TransformMatrix", [f32(1, 3, 2)], AROUND, r"must be \[1, landmarks, 3\]"),
        ("Landmarks2TransformMatrix", [f32(1, 3, 3)], AROUND | {"version": 1}, "only version 2"),
        ("TransformTensorBilinear", [f32(1, 3, 3, 1), f32(1, 4, 4)], {}, "a crop cannot be 0×0"),
        ("TransformTensorBilinear", [f32(2, 3, 3, 1), f32(1, 4, 4)], CROP, "a batch of one"),
        ("TransformLandmarks", [f32(1, 3, 2), f32(3, 3)], {}, "one 4×4 matrix"),
        ("TransformLandmarks", [f32(1, 3, 2), i32(4, 4)], {}, "must be float32"),
        ("Resampler", [f32(1, 3, 3, 1), f32(1, 2, 2, 2)], {}, "an x and a y for each pixel"),
    ],
)
def test_refused(name, inputs, options, message):
    check_refused(operator(name, inputs, **options), message)
