"""The frame of a chart: two axes with their ticks, and where a value lies along each."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from nnkiln.tools.report.markup import Content, Markup, tag

WIDTH = 1100
_LEFT, _RIGHT, _TOP, _BOTTOM = 84, 16, 12, 44


@dataclass(frozen=True)
class Axis:
    title: str
    low: float
    high: float
    label: Callable[[float], str]
    is_logarithmic: bool = False
    finest_step: float = 0

    def fraction(self, value: float) -> float:
        if self.is_logarithmic:
            return math.log(value / self.low) / math.log(self.high / self.low)
        return (value - self.low) / (self.high - self.low)

    def ticks(self) -> list[float]:
        if self.is_logarithmic:
            powers = range(math.floor(math.log10(self.low)), math.ceil(math.log10(self.high)) + 1)
            ticks = [factor * 10.0**power for power in powers for factor in ((1, 3) if len(powers) < 7 else (1,))]
        else:
            rough = max((self.high - self.low) / 8, self.finest_step)
            step = min(s for factor in (1, 2, 5, 10) if (s := factor * 10.0 ** math.floor(math.log10(rough))) >= rough)
            ticks = [step * count for count in range(math.floor(self.high / step) + 1)]
        return [tick for tick in ticks if self.low <= tick <= self.high]


def counting(title: str, count: int) -> Axis:
    """Item k lies from k − ½ to k + ½."""
    return Axis(title, -0.5, max(count, 1) - 0.5, "{:.0f}".format, finest_step=1)


@dataclass(frozen=True)
class Plot:
    across: Axis
    up: Axis
    height: int

    def x(self, value: float) -> float:
        return _LEFT + self.across.fraction(value) * (WIDTH - _LEFT - _RIGHT)

    def y(self, value: float) -> float:
        return self.height - _BOTTOM - self.up.fraction(value) * (self.height - _BOTTOM - _TOP)

    def box(self, left: float, right: float, low: float, high: float, style: str) -> Markup:
        """Never so thin that it vanishes, and apart from its neighbours where there is room."""
        width, height = self.x(right) - self.x(left), max(self.y(low) - self.y(high), 1)
        gap = min(width / 10, 1.5) if width > 4 else 0
        x, y = self.x(left) + gap / 2, self.y(low) - height
        return tag("rect", x=x, y=y, width=max(width - gap, 1), height=height, class_=style)

    def draw(self, name: str, *marks: Content) -> Markup:
        left, right, bottom = _LEFT, WIDTH - _RIGHT, self.height - _BOTTOM
        frame = []
        for tick in self.across.ticks():
            x = self.x(tick)
            frame.append(tag("line", x1=x, x2=x, y1=_TOP if self.across.is_logarithmic else bottom, y2=bottom + 4))
            frame.append(tag("text", self.across.label(tick), x=x, y=bottom + 18, text_anchor="middle"))
        for tick in self.up.ticks():
            y = self.y(tick)
            frame.append(tag("line", x1=left - 4, x2=right, y1=y, y2=y))
            frame.append(tag("text", self.up.label(tick), x=left - 8, y=y + 4, text_anchor="end"))
        frame.append(tag("text", self.across.title, x=(left + right) / 2, y=self.height - 5, text_anchor="middle"))
        turned = f"translate(12 {(_TOP + bottom) / 2}) rotate(-90)"
        frame.append(tag("text", self.up.title, transform=turned, text_anchor="middle"))
        size = f"0 0 {WIDTH} {self.height}"
        return tag("svg", tag("g", frame, class_="frame"), marks, viewBox=size, role="img", aria_label=name)
