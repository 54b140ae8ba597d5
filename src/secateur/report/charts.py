"""Mapping series of points to SVG coordinates. The template draws them."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace

type Point = tuple[float, float]
type Format = Callable[[float], str]

WIDTH, HEIGHT = 400, 230
LEFT, RIGHT, TOP, BOTTOM = 62, 384, 10, 188


@dataclass(frozen=True)
class Series:
    name: str
    points: list[Point]
    color: int = 0
    show_line: bool = True
    show_markers: bool = True
    opacity: float = 1.0


@dataclass(frozen=True)
class Chart:
    """Positions are in SVG coordinates."""

    title: str
    x_label: str
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    series: list[Series]


def extract_points(xs: Iterable[float | None], ys: Iterable[float | None]) -> list[Point]:
    """A report holds None for a number that was not finite."""
    return [(x, y) for x, y in zip(xs, ys, strict=True) if x is not None and y is not None]


def compute_ticks(values: Sequence[float]) -> list[float]:
    """Round numbers that span the values.

    >>> compute_ticks([0.3, 7.2])
    [0, 2, 4, 6, 8]
    """
    low, high = min(values), max(values)
    if high - low <= 1e-5 * max(abs(low), abs(high)):
        margin = abs(low) / 20 or 1
        low, high = low - margin, high + margin
    power = 10 ** math.floor(math.log10((high - low) / 5))
    step = next(power * factor for factor in (1, 2, 5, 10, 20) if 5 * power * factor >= high - low)
    if all(isinstance(value, int) for value in values):
        step = max(step, 1)
    return [step * index for index in range(math.floor(low / step + 1e-9), math.ceil(high / step - 1e-9) + 1)]


def _scale_value(value: float, ticks: list[float], start: int, end: int) -> float:
    return round(start + (end - start) * (value - ticks[0]) / (ticks[-1] - ticks[0]), 1)


def format_number(value: float) -> str:
    return f"{value:.6g}"


def format_percent(value: float) -> str:
    return f"{100 * value:.6g}%"


def build_chart(
    title: str,
    x_label: str,
    series: Sequence[Series],
    x_format: Format = format_number,
    y_format: Format = format_number,
) -> list[Chart]:
    """One chart, or none if there is nothing to draw."""
    points = [point for curve in series for point in curve.points]
    if not points:
        return []
    xs, ys = (compute_ticks(values) for values in zip(*points, strict=True))

    def scale_point(point: Point) -> Point:
        return _scale_value(point[0], xs, LEFT, RIGHT), _scale_value(point[1], ys, BOTTOM, TOP)

    scaled_series = [replace(curve, points=list(map(scale_point, curve.points))) for curve in series if curve.points]
    x_ticks = [(_scale_value(x, xs, LEFT, RIGHT), x_format(x)) for x in xs]
    y_ticks = [(_scale_value(y, ys, BOTTOM, TOP), y_format(y)) for y in ys]
    return [Chart(title, x_label, x_ticks, y_ticks, scaled_series)]
