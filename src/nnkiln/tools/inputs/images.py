"""An image file as the 8-bit pixels that a viewer would show, in the size and layout of a model's input."""

import re
from dataclasses import dataclass
from typing import IO

import numpy as np
from PIL import Image, UnidentifiedImageError

from nnkiln.graph import Array, InputError, Shape, Tensor
from nnkiln.graph.errors import filtered_warnings
from nnkiln.graph.limits import MAX_IMAGE_PIXELS
from nnkiln.tools.inputs.remarks import Remark

FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "AVIF", "PPM")  # Pillow hands some others to outside programs
_MAGIC = re.compile(
    rb"\xff\xd8\xff|\x89PNG|BM.{12}[\x0c-\x7c]\0\0\0|GIF8|II[*+]\0|MM\0[*+]|RIFF....WEBP|....ftyp(.{4}){0,8}avi[fs]|P[1-6f]\s",
    re.DOTALL,
)
_MODES = {1: "L", 3: "RGB", 4: "RGBA"}
_MODE_NAMES = {"L": "grey", "1": "black and white", "LA": "grey", "P": "paletted", "PA": "paletted"}
_HAS_MORE = "nnkiln: has more frames"
_EXIF_ORIENTATION = 0x0112
# Pillow's `exif_transpose` also writes the tags again, which fails on those that some cameras make.
_UPRIGHTING = dict(
    enumerate(
        ["FLIP_LEFT_RIGHT", "ROTATE_180", "FLIP_TOP_BOTTOM", "TRANSPOSE", "ROTATE_270", "TRANSVERSE", "ROTATE_90"], 2
    )
)


@dataclass(frozen=True)
class Layout:
    """How a tensor holds one picture."""

    height: int | None  # None where the model leaves it open
    width: int | None
    channels: int
    channels_first: bool
    shape: Shape  # the tensor's, with a batch of one and -1 for an open size

    @property
    def channel_axis(self) -> int:
        return -3 if self.channels_first else -1


@dataclass(frozen=True, eq=False)
class Frame:
    """Where a picture lies in an input. Sizes are a width and a height."""

    size: tuple[int, int]  # the picture's own, upright
    input_size: tuple[int, int]
    channels_first: bool
    placed: tuple[int, int, int, int]  # left, top, width and height, in the input's pixels
    source: Image.Image | None = None  # None if the input came as an array

    def in_picture(self, shares: Array) -> Array:
        """The pixels of points whose x and y are shares of the input's size."""
        return (shares * self.input_size - self.placed[:2]) / self.placed[2:] * self.size

    def in_input(self, pixels: Array) -> Array:
        return (pixels / self.size * self.placed[2:] + self.placed[:2]) / self.input_size


def frame_of(shape: Shape, layout: Layout) -> Frame | None:
    """For an input that came as an array of that shape, and so is its own picture."""
    if len(shape) < 3 or not all(shape):
        return None
    height, width = shape[-2:] if layout.channels_first else shape[-3:-1]
    return Frame((width, height), (width, height), layout.channels_first, (0, 0, width, height))


def layout_of(tensor: Tensor) -> Layout | None:
    """None if `tensor` does not look like a picture."""
    # A converter stores 1 for an open size unless it was given a sample, which is then the size to use.
    open_sizes = tensor.shape_signature or tensor.shape
    sizes = [None if (size, stated) == (1, -1) else size for size, stated in zip(tensor.shape, open_sizes, strict=True)]
    batch = (1,) if tensor.rank == 4 else ()
    match sizes[len(batch) :]:
        case [height, width, 1 | 3 | 4 as channels] if batch or tensor.shape[0] > 1:
            first = False
        case [None | 1, height, width] if not batch:  # a batch of grey pictures, or one with its channel first
            channels, first = 1, True
        case [1 | 3 | 4 as channels, height, width]:
            first = True
        case _:
            return None
    if any(size is not None and size < 2 for size in (height, width)):
        return None
    picture = (channels, height or -1, width or -1) if first else (height or -1, width or -1, channels)
    return Layout(height, width, channels, first, batch + picture)


def is_image(head: bytes) -> bool:
    return bool(_MAGIC.match(head))


def open_image(stream: IO[bytes]) -> Image.Image:
    try:
        with filtered_warnings("ignore"):  # about size and odd tags; what cannot be read raises
            image = Image.open(stream, formats=FORMATS)
            if image.width * image.height > MAX_IMAGE_PIXELS:
                raise Image.DecompressionBombError
            image.info[_HAS_MORE] = image.format != "MPO" and getattr(image, "is_animated", False)  # MPO adds previews
            image.load()
    except UnidentifiedImageError:
        raise InputError("it is a damaged image") from None
    except Image.DecompressionBombError:
        raise InputError(f"the image is too large, past the limit of {MAX_IMAGE_PIXELS:,} pixels; shrink it") from None
    except MemoryError:
        raise
    except Exception as error:  # Pillow's decoders have no error of their own
        raise InputError(f"the image is truncated or damaged ({error})") from None
    return image


def pixels_for(source: Image.Image, layout: Layout, border: int | None = None) -> tuple[Array, list[str], Frame]:
    """The uint8 pixels in the shape that `layout` describes, and each thing that was done to get them.

    With a `border`, the picture keeps its proportions, and that grey fills the rest.
    """
    image = source
    steps: list[str] = [Remark("only the first of its frames or pages is used")] if image.info.get(_HAS_MORE) else []
    if turn := _UPRIGHTING.get(_orientation(image)):
        image = image.transpose(Image.Transpose[turn])
        steps.append("turned upright")
    if image.mode.startswith(("I", "F")):
        image = _to_eight_bits(image)
        steps.append("reduced from 16 bits to 8")
    mode = _MODES[layout.channels]
    before, after = (_MODE_NAMES.get(name, name) for name in (image.mode, mode))
    if before != after:
        steps.append(f"converted from {before} to {after}")
    if image.has_transparency_data and mode != "RGBA":
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        steps.append("laid on white")
    try:
        image = image.convert(mode)
    except ValueError:
        raise InputError(f"the image's colours are in {image.mode}; save it as RGB") from None
    size = layout.width or image.width, layout.height or image.height
    own, inner = image.size, size
    if border is not None:
        ratio = min(size[0] / own[0], size[1] / own[1])
        inner = max(round(own[0] * ratio), 1), max(round(own[1] * ratio), 1)
    corner = (size[0] - inner[0]) // 2, (size[1] - inner[1]) // 2
    if inner != own:
        steps.append(f"resized from {own[0]}x{own[1]} to {inner[0]}x{inner[1]} (bilinear, no crop)")
        image = image.resize(inner, Image.Resampling.BILINEAR)
    if inner != size:
        steps.append(f"letterboxed to {size[0]}x{size[1]}")
        image, middle = Image.new("L", size, border).convert(mode), image
        image.paste(middle, corner)
    pixels = np.moveaxis(np.asarray(image).reshape(size[1], size[0], layout.channels), -1, layout.channel_axis)
    frame = Frame(own, size, layout.channels_first, (*corner, *inner), source)
    return pixels.reshape(layout.shape[:-3] + pixels.shape), steps, frame


def _orientation(image: Image.Image) -> int:
    try:
        with filtered_warnings("ignore"):
            return int(image.getexif().get(_EXIF_ORIENTATION, 1))
    except Exception:  # a viewer shows a picture with damaged tags as it is stored
        return 1


def _to_eight_bits(image: Image.Image) -> Image.Image:
    """Pillow's own conversion clips at 255, which turns a 16-bit picture white."""
    samples = np.asarray(image)
    if image.mode == "F" or samples.min() < 0 or samples.max() > 0xFFFF:
        raise InputError("the image has 32-bit samples, whose range is unknown; save it with 8 or 16 bits, or as .npy")
    reduced = Image.fromarray(np.rint(samples / 257).astype(np.uint8))
    if "transparency" in image.info:  # one 16-bit value
        reduced.putalpha(Image.fromarray(samples != image.info["transparency"]))
    return reduced
