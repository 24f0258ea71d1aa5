"""From a user's files to arrays for the inputs of a model. A file is known by its first bytes, before it is read."""

import io
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import IO, TypeAlias

import numpy as np
from PIL import Image

from nnkiln.formats import foreign
from nnkiln.graph import Array, DType, InputError
from nnkiln.runtime.arguments import takes_any_rank
from nnkiln.tools.inputs import arrays, images, sound_files, sounds
from nnkiln.tools.inputs.feeding import Blame, Fixed, Playing, Window, windows_of
from nnkiln.tools.inputs.files import blaming
from nnkiln.tools.inputs.ports import Port, Ports
from nnkiln.tools.inputs.scaling import Scaling
from nnkiln.tools.inputs.ultralytics import LETTERBOX_GREY
from nnkiln.tools.inputs.values import from_array, from_pixels, takes_features

_Content: TypeAlias = Array | Image.Image | tuple[sounds.Recording, sounds.Layout]


def read_inputs(arguments: Sequence[str], ports: Ports, scaling: Scaling | None, notes: list[str]) -> Iterator[Window]:
    """The inputs of each run. After the last, `notes` gets one for each file that had to be changed to fit.

    An argument is a path, or NAME=PATH. Those without a name fill the other inputs in order, unless there is only one
    and it is an .npz file: that may hold them all.
    """
    sources, contents, blames = _sources(arguments, ports.inputs), [], list[Blame]()
    with ExitStack() as stack:
        for position, port in enumerate(ports.inputs):
            path = sources[position]
            blames.append(partial(blaming, f"cannot use {str(path)!r} as input {port}"))
            with blames[-1]():
                stream = stack.enter_context(path.open("rb"))
                stream_or_copy = stream if stream.seekable() else io.BytesIO(stream.read())
                is_alone = list(sources.values()).count(path) == 1
                contents.append(_read(stream_or_copy, port, position, scaling, is_alone, stack))
        feeds = _feeds(contents, ports.inputs, scaling, blames)
        yield from windows_of(feeds, ports)
    notes += [f"{sources[at].name}: {'; '.join(feed.steps)}" for at, feed in enumerate(feeds) if feed.steps]


def decode_inputs(
    content: IO[bytes] | Array, ports: Ports, scaling: Scaling | None, steps: list[str]
) -> Iterator[Window]:
    """All of a model's inputs from one file or one array. After the last, `steps` gets each thing done to them."""
    count = len(ports.inputs)
    if count != 1 and (isinstance(content, np.ndarray) or not head_of(content).startswith(arrays.ZIP_MAGIC)):
        raise InputError(f"the model has {count} inputs, so each item must be an .npz file that holds them all")
    if isinstance(content, np.ndarray):
        fixed = _fit(content, ports.inputs[0], scaling)
        steps += fixed.steps
        yield Window([fixed.array], frame=fixed.frame)
        return
    with ExitStack() as stack:
        contents = [_read(content, port, at, scaling, count == 1, stack) for at, port in enumerate(ports.inputs)]
        feeds = _feeds(contents, ports.inputs, scaling, [nullcontext] * count)
        yield from windows_of(feeds, ports)
    steps += [step for feed in feeds for step in feed.steps]


def head_of(stream: IO[bytes]) -> bytes:
    stream.seek(0)
    head = stream.read(foreign.HEAD_BYTES)
    stream.seek(0)
    return head


def check_kind(head: bytes) -> None:
    """Raises InputError unless a file that starts with `head` may be an input."""
    if not (
        head.startswith((arrays.NPY_MAGIC, arrays.ZIP_MAGIC)) or sound_files.is_sound(head) or images.is_image(head)
    ):
        known = (
            f"neither .npy, .npz, a sound ({', '.join(sound_files.FORMATS)}) nor an image ({', '.join(images.FORMATS)})"
        )
        raise InputError(f"it is {foreign.describe(head) or known}")


def paths_in(arguments: Sequence[str], ports: Sequence[Port]) -> list[Path]:
    named, paths = _split(arguments, ports)
    return [*named.values(), *paths]


def _sources(arguments: Sequence[str], ports: Sequence[Port]) -> dict[int, Path]:
    named, paths = _split(arguments, ports)
    rest = [position for position in range(len(ports)) if position not in named]
    if len(paths) == 1 and paths[0].suffix.lower() == ".npz":
        paths *= len(rest) or 1
    if len(paths) != len(rest):
        wanted = ", ".join(map(str, ports)) or "none"
        raise InputError(f"{len(arguments)} input file(s) given, but the model has {len(ports)} input(s): {wanted}")
    return named | dict(zip(rest, paths, strict=True))


def _split(arguments: Sequence[str], ports: Sequence[Port]) -> tuple[dict[int, Path], list[Path]]:
    names = [port.name for port in ports]
    named, paths = {}, []
    for argument in arguments:
        name, equals, path = argument.partition("=")
        if not equals or (name not in names and Path(argument).exists()):
            paths.append(Path(argument))
        elif name not in names:
            raise InputError(f"{argument!r} is no file, and the model has no input {name!r}; it has {names}")
        elif names.index(name) in named:
            raise InputError(f"the input {name!r} is given twice")
        else:
            named[names.index(name)] = Path(path)
    return named, paths


def _read(
    stream: IO[bytes], port: Port, position: int, scaling: Scaling | None, alone: bool, stack: ExitStack
) -> _Content:
    """`stack` closes a recording."""
    check_kind(head := head_of(stream))
    if head.startswith(arrays.NPY_MAGIC):
        return arrays.parse_npy(stream.read())
    if head.startswith(arrays.ZIP_MAGIC):
        members = arrays.parse_npz(stream.read())
        keys = [port.name, f"input_{position}", f"arr_{position}", *(members if alone and len(members) == 1 else ())]
        if (key := next((key for key in keys if key in members), None)) is None:
            raise InputError(f"it has no array {port.name!r}, only {', '.join(map(repr, members))}")
        return members[key]
    if sound_files.is_sound(head):
        if (layout := sounds.layout_of(port.tensor)) is None or (scaling is None and takes_features(port.tensor)):
            raise InputError("it is a sound, and this input does not look like raw samples; give features as .npy")
        return stack.enter_context(sounds.open_recording(stream)), layout
    return images.open_image(stream)


def _feeds(
    contents: Sequence[_Content], ports: Sequence[Port], scaling: Scaling | None, blames: Sequence[Blame]
) -> list[Fixed | Playing]:
    """`scaling` is for the pictures and the sounds. Only where there are none is it for the other arrays."""
    are_media = [
        not isinstance(content, np.ndarray) or (content.dtype == np.uint8 and bool(images.layout_of(port.tensor)))
        for content, port in zip(contents, ports, strict=True)
    ]
    feeds: list[Fixed | Playing] = []
    for content, port, blame, is_media in zip(contents, ports, blames, are_media, strict=True):
        with blame():
            if isinstance(content, np.ndarray):
                feeds.append(_fit(content, port, scaling if is_media or not any(are_media) else None))
            elif isinstance(content, tuple):
                feeds.append(Playing(*content, port, scaling, blame))
            else:
                feeds.append(_fit_image(content, port, scaling))
    return feeds


def _fit_image(image: Image.Image, port: Port, scaling: Scaling | None) -> Fixed:
    if (layout := images.layout_of(port.tensor)) is None or port.tensor.dtype.numpy.kind not in "iuf":
        raise InputError("it is an image, which this input does not look like; give an .npy file")
    if port.yolo and port.yolo.size:
        layout = replace(layout, height=layout.height or port.yolo.size[0], width=layout.width or port.yolo.size[1])
    border = LETTERBOX_GREY if port.yolo and port.yolo.finds_objects else None
    pixels, shaping, frame = images.pixels_for(image, layout, border)
    array, steps = from_pixels(pixels, port, scaling, layout.channel_axis)
    return Fixed(array, shaping + steps, frame)


def _fit(array: Array, port: Port, scaling: Scaling | None) -> Fixed:
    """Other shapes than these are the network's to take or to refuse."""
    tensor, shaping = port.tensor, []
    layout = images.layout_of(tensor)
    if array.ndim != tensor.rank:
        if [size for size in array.shape if size != 1] == [size for size in tensor.shape if size != 1]:
            shaping.append(f"reshaped from {list(array.shape)} to {list(tensor.shape)}")
            array = array.reshape(tensor.shape)
        elif array.ndim == tensor.rank - 1 and tensor.shape[0] == 1:
            shaping.append("batch axis added")
            array = array[None]
        elif not takes_any_rank(tensor):
            raise InputError(f"its shape is {list(array.shape)}")
    frame = images.frame_of(array.shape, layout) if layout else None
    if layout and array.dtype == np.uint8 and tensor.dtype is not DType.UINT8 and tensor.dtype.numpy.kind in "if":
        array, steps = from_pixels(array, port, scaling, layout.channel_axis)
        return Fixed(array, [*shaping, "taken as pixels", *steps], frame)
    array, steps = from_array(array, tensor, scaling, layout.channel_axis if layout else -1)
    return Fixed(array, shaping + steps, frame)
