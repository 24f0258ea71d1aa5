"""Made-up pictures, which show how a layer's inputs go together where the user has no samples."""

from collections.abc import Iterator

import numpy as np

from nnkiln.graph import Array, DType, Model
from nnkiln.tools.inputs.ports import Port, ports_of
from nnkiln.tools.inputs.scaling import Scaling

COUNT = 48
_DISCS, _TEXTURES = 120, 6
_USUAL = Scaling((127.5,), (127.5,), "")


def picture_input(model: Model) -> Port | None:
    """The model's only input, if it is one."""
    ports = ports_of(model).inputs
    x = ports[0].tensor if len(ports) == 1 else None
    is_picture = x and x.dtype is DType.FLOAT32 and x.rank == 4 and x.shape[3] in (1, 3) and min(x.shape[1:3]) >= 16
    return ports[0] if is_picture else None


def pictures_for(port: Port) -> Iterator[list[Array]]:
    """Overlapping discs of all sizes, with a photograph's edges and spectrum (the "dead leaves" model), and stripes."""
    random, (_, height, width, channels) = np.random.default_rng(0), port.tensor.shape
    rows, columns = np.arange(height)[:, None], np.arange(width)
    for _ in range(COUNT):
        palette = random.uniform(30, 225, (4, 1)) + random.normal(0, 30, (4, channels))
        pixels = np.tile(palette[0], (height, width, 1))
        for radius in (
            max(height, width) * random.uniform(0.3, 0.6) / np.arange(1, _DISCS + 1) ** random.uniform(0.4, 0.9)
        ):
            y, x = random.uniform(0, 1, 2) * (height, width)
            colour = palette[random.integers(len(palette))] + random.normal(0, 25)
            pixels[(rows - y) ** 2 + (columns - x) ** 2 < radius**2] = colour
        pixels = (pixels + np.roll(pixels, 1, 0) + np.roll(pixels, 1, 1)) / 3 + random.normal(0, 3, (height, width, 1))
        for _ in range(_TEXTURES):
            angle, frequency = random.uniform(0, np.pi), 0.15 * 10 ** random.random()
            y, x, tall, wide = random.uniform((0, 0, 0.05, 0.05), (1, 1, 0.3, 0.3)) * (height, width, height, width)
            stripes = np.sin(frequency * (rows * np.sin(angle) + columns * np.cos(angle))) * random.uniform(0, 40)
            pixels += (stripes * ((abs(rows - y) < tall) & (abs(columns - x) < wide)))[..., None]
        picture = (port.pixels or _USUAL).apply(pixels.clip(0, 255), -1)
        yield [np.broadcast_to(picture, port.tensor.shape).astype(np.float32, order="C")]
