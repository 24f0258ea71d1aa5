"""MediaPipe's operators that look closer at a part of a face or a body.

Some landmarks give a matrix, which takes a crop's (x, y, 0, 1) to the whole. The features are cropped by it, and the
landmarks that are found in the crop go back through it. Only the first two of its four rows count.
"""

from dataclasses import dataclass

import numpy as np

from nnkiln.graph import CUSTOM_PREFIX, Array, DType
from nnkiln.ops.algebra import Number
from nnkiln.ops.custom_options import flex_options
from nnkiln.ops.node import Node
from nnkiln.ops.registry import Shapes, define

TO_MATRIX = f"{CUSTOM_PREFIX}Landmarks2TransformMatrix"
CROP = f"{CUSTOM_PREFIX}TransformTensorBilinear"
TRANSFORM = f"{CUSTOM_PREFIX}TransformLandmarks"
RESAMPLE = f"{CUSTOM_PREFIX}Resampler"
_MATRIX = 1, 4, 4
_NOTE = "MediaPipe's, in version 2"


@dataclass(frozen=True)
class CropOptions:
    output_height: int = 0
    output_width: int = 0
    subset_idxs: tuple[int, ...] = ()  # the landmarks that the crop encloses
    left_rotation_idx: int = 0  # the line from this landmark to the right one gets the target's angle in the crop
    right_rotation_idx: int = 0
    target_rotation_radians: float = 0.0
    scale_x: float = 0.0
    scale_y: float = 0.0
    multiplier: float = 1.0


def _check(node: Node, is_versioned: bool = True) -> None:
    if is_versioned and node.operator.version != 2:
        node.refuse(f"it has version {node.operator.version}, and only version 2 is supported")
    for tensor in (*map(node.input, range(len(node.inputs))), node.output):
        node.require_type(tensor, DType.FLOAT32)


def _crop_size(node: Node) -> tuple[int, int]:
    options = flex_options(node, CropOptions)
    height, width = options.output_height, options.output_width
    node.require(min(height, width) > 0, f"a crop cannot be {height}×{width}")
    return height, width


def _require_one_with_matrix(node: Node, rank: int) -> None:
    x, matrix = node.input(0), node.input(1)
    node.require_rank(x, rank)
    node.require(x.shape[0] == 1, f"{x} must have a batch of one")
    node.require(matrix.size == 16, f"{matrix} must be one 4×4 matrix")


def _matrix_shape(node: Node) -> Shapes:
    _check(node)
    _crop_size(node)
    landmarks, options = node.input(0), flex_options(node, CropOptions)
    node.require_rank(landmarks, 3)
    node.require(landmarks.shape[0] == 1 and landmarks.shape[2] == 3, f"{landmarks} must be [1, landmarks, 3]")
    node.require(options.subset_idxs, "it names no landmarks to enclose")
    named = *options.subset_idxs, options.left_rotation_idx, options.right_rotation_idx
    node.require(min(named) >= 0 and max(named) < landmarks.shape[1], f"it names a landmark that {landmarks} lacks")
    node.require(options.scale_x > 0 and options.scale_y > 0, "its scales must be positive")
    if options.multiplier != 1:
        node.refuse("its multiplier must be 1")
    return [_MATRIX]


def crop_matrix(options: CropOptions, cos: Number, sin: Number, along: Number, across: Number) -> list[Number]:
    """Its 16 entries. `along` and `across` are the least and the greatest coordinate on the turned axes."""
    (x_step, x_start), (y_step, y_start) = (
        ((greatest - least) * (scale / size), (least + greatest) * 0.5 - (greatest - least) * (scale / 2))
        for (least, greatest), scale, size in (
            (along, options.scale_x, options.output_width),
            (across, options.scale_y, options.output_height),
        )
    )
    first = [cos * x_step, -sin * y_step, 0.0, cos * x_start - sin * y_start]
    second = [sin * x_step, cos * y_step, 0.0, sin * x_start + cos * y_start]
    return [*first, *second, 0.0, 0.0, 1.0, 0.0, 0.0, 0.0, 0.0, 1.0]


@define(TO_MATRIX, _matrix_shape, types=[DType.FLOAT32], note=_NOTE)
def _landmarks_to_matrix(node: Node, landmarks: Array) -> Array:
    options, points = flex_options(node, CropOptions), landmarks[0, :, :2].astype(np.float64)
    run, rise = points[options.right_rotation_idx] - points[options.left_rotation_idx]
    angle = np.arctan2(rise, run) - options.target_rotation_radians
    cos, sin, (x, y) = np.cos(angle), np.sin(angle), points[list(options.subset_idxs)].T
    ranges = ((np.fmin.reduce(turned), np.fmax.reduce(turned)) for turned in (cos * x + sin * y, cos * y - sin * x))
    return np.array(crop_matrix(options, cos, sin, *ranges), np.float32).reshape(_MATRIX)


def _transformed_shape(node: Node) -> Shapes:
    _check(node)
    _require_one_with_matrix(node, 3)
    node.require(node.input(0).shape[2] in (2, 3), f"{node.input(0)} must have 2 or 3 coordinates for each landmark")
    return [node.input(0).shape]


@define(TRANSFORM, _transformed_shape, types=[DType.FLOAT32], inputs=2, note=_NOTE)
def _transform_landmarks(node: Node, landmarks: Array, matrix: Array) -> Array:
    rows, result = matrix.reshape(4, 4)[:2], landmarks.copy()
    result[..., :2] = landmarks[..., :1] * rows[:, 0] + landmarks[..., 1:2] * rows[:, 1] + rows[:, 3]
    return result


def _sampled(images: Array, x: Array, y: Array, inside: Array) -> Array:
    """Bilinear, with zeros around each image. The coordinates are [batch, height, width], and above −1 if `inside`."""
    x, y = np.where(inside, x, np.float32(0)), np.where(inside, y, np.float32(0))
    padded, batch = np.pad(images, ((0, 0), (1, 2), (1, 2), (0, 0))), np.arange(len(images))[:, None, None]
    left, top = np.floor(x).astype(np.intp) + 1, np.floor(y).astype(np.intp) + 1
    right, down = (x - np.floor(x))[..., None], (y - np.floor(y))[..., None]
    upper, lower = (
        (1 - right) * padded[batch, row, left] + right * padded[batch, row, left + 1] for row in (top, top + 1)
    )
    return np.where(inside[..., None], (1 - down) * upper + down * lower, np.float32(0))


def _cropped_shape(node: Node) -> Shapes:
    _check(node)
    _require_one_with_matrix(node, 4)
    return [(1, *_crop_size(node), node.input(0).shape[3])]


def _sampling_bytes(node: Node) -> int:
    batch, height, width, channels = node.input(0).shape
    return 4 * batch * (height + 3) * (width + 3) * channels + 64 * batch * node.output.shape[1] * node.output.shape[2]


@define(CROP, _cropped_shape, types=[DType.FLOAT32], inputs=2, note=_NOTE, workspace=_sampling_bytes)
def _transform_tensor(node: Node, image: Array, matrix: Array) -> Array:
    """The matrix is for pixels' corners, and sampling for their centres. Beyond the outer centres lies zero."""
    rows, columns = np.indices((1, *_crop_size(node)), np.float32)[1:] + np.float32(0.5)
    x, y = (columns * a + rows * b + (shift - np.float32(0.5)) for a, b, _, shift in matrix.reshape(4, 4)[:2])
    return _sampled(image, x, y, (x >= 0) & (x <= image.shape[2] - 1) & (y >= 0) & (y <= image.shape[1] - 1))


def _resampled_shape(node: Node) -> Shapes:
    _check(node, is_versioned=False)
    images, places = node.input(0), node.input(1)
    node.require_rank(images, 4)
    node.require(places.shape == (*images.shape[:3], 2), f"{places} must have an x and a y for each pixel of {images}")
    return [images.shape]


@define(RESAMPLE, _resampled_shape, types=[DType.FLOAT32], inputs=2, note="MediaPipe's", workspace=_sampling_bytes)
def _resampler(node: Node, images: Array, places: Array) -> Array:
    x, y = places[..., 0], places[..., 1]
    return _sampled(images, x, y, (x > -1) & (x < images.shape[2]) & (y > -1) & (y < images.shape[1]))
