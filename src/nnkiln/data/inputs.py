"""From the files named on a command line to one array for each input of a model."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image

from nnkiln.data import arrays, images, sounds
from nnkiln.data.files import blaming
from nnkiln.data.ports import Port
from nnkiln.data.values import Scaling, from_array, from_pixels, from_samples
from nnkiln.formats import foreign
from nnkiln.graph import Array, DType, InputError
from nnkiln.runtime.arguments import takes_any_rank


def read_inputs(
    arguments: Sequence[str], ports: Sequence[Port], scaling: Scaling | None
) -> tuple[list[Array], list[str]]:
    """The arrays in the order of `ports`, and a note for each that had to be changed to fit.

    An argument is a path, or NAME=PATH. Those without a name fill the other inputs in order, unless there is only one
    and it is an .npz file: that may hold them all.
    """
    sources = _sources(arguments, ports)
    fitted, notes = [], []
    for position, port in enumerate(ports):
        path = sources[position]
        with blaming(f"cannot use {str(path)!r} as input {port}"):
            array, steps = _read(path.read_bytes(), port, position, scaling, list(sources.values()).count(path) == 1)
        fitted.append(array)
        if steps:
            notes.append(f"{path.name}: {'; '.join(steps)}")
    return fitted, notes


def decode_inputs(
    content: bytes | Array, ports: Sequence[Port], scaling: Scaling | None
) -> tuple[list[Array], list[str]]:
    """All of a model's inputs from one file's bytes or from one array, and each thing that was done to them."""
    if len(ports) != 1 and not (isinstance(content, bytes) and content.startswith(arrays.ZIP_MAGIC)):
        raise InputError(f"the model has {len(ports)} inputs, so each item must be an .npz file that holds them all")
    fitted = [
        _read(content, port, position, scaling, len(ports) == 1)
        if isinstance(content, bytes)
        else _fit(content, port, scaling)
        for position, port in enumerate(ports)
    ]
    return [array for array, _ in fitted], [step for _, steps in fitted for step in steps]


def first_picture(arguments: Sequence[str], ports: Sequence[Port]) -> Image.Image:
    for _, path in sorted(_sources(arguments, ports).items()):
        with blaming(f"cannot draw on {str(path)!r}"):
            if image := images.open_image(path.read_bytes()):
                return image
    raise InputError("there is nothing to draw on, as no input is an image file")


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


def _read(contents: bytes, port: Port, position: int, scaling: Scaling | None, alone: bool) -> tuple[Array, list[str]]:
    if contents.startswith(arrays.NPY_MAGIC):
        return _fit(arrays.parse_npy(contents), port, scaling)
    if contents.startswith(arrays.ZIP_MAGIC):
        members = arrays.parse_npz(contents)
        keys = [port.name, f"input_{position}", f"arr_{position}", *(members if alone and len(members) == 1 else ())]
        if (key := next((key for key in keys if key in members), None)) is None:
            raise InputError(f"it has no array {port.name!r}, only {', '.join(map(repr, members))}")
        return _fit(members[key], port, scaling)
    if sounds.is_wav(contents):
        samples, shaping = sounds.samples_for(sounds.parse_wav(contents), port.tensor, port.metadata.sample_rate)
        array, steps = from_samples(samples, port.tensor, scaling)
        return array, shaping + steps
    if (image := images.open_image(contents)) is None:
        kind = foreign.describe(contents[: foreign.HEAD_BYTES])
        known = f"neither .npy, .npz, WAV nor an image in {', '.join(images.FORMATS)}"
        raise InputError(f"it is {'a damaged image' if kind == foreign.IMAGE else kind or known}")
    if (layout := images.layout_of(port.tensor)) is None or port.tensor.dtype.numpy.kind not in "iuf":
        raise InputError("it is an image, which this input does not look like; give an .npy file")
    pixels, shaping = images.pixels_for(image, layout)
    array, steps = from_pixels(pixels, port, scaling, layout.channel_axis)
    return array, shaping + steps


def _fit(array: Array, port: Port, scaling: Scaling | None) -> tuple[Array, list[str]]:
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
    if layout and array.dtype == np.uint8 and tensor.dtype is not DType.UINT8 and tensor.dtype.numpy.kind in "if":
        array, steps = from_pixels(array, port, scaling, layout.channel_axis)
        return array, [*shaping, "taken as pixels", *steps]
    array, steps = from_array(array, tensor, scaling, layout.channel_axis if layout else -1)
    return array, shaping + steps
