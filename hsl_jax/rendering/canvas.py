"""Draws antialiased shapes in world coordinates with Pillow, which is faster than matplotlib."""

import functools
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import matplotlib as mpl
from PIL import Image, ImageDraw, ImageFont

OVERSAMPLING = 2
FOREGROUND, OPPONENT_COLOR, BACKGROUND = "#222222", "#4d4d4d", "#f7f6f2"


class Viewport(NamedTuple):
    """The world coordinates of an image's edges."""

    left: float
    right: float
    top: float
    bottom: float


class Canvas:
    """Positions and radii are in world units, and line widths and text sizes in pixels."""

    def __init__(self, viewport: Viewport, width: int, background: str = BACKGROUND) -> None:
        self._viewport = viewport
        self._scale = OVERSAMPLING * width / (viewport.right - viewport.left)
        self._scale_y = self._scale if viewport.bottom > viewport.top else -self._scale
        height = round((viewport.bottom - viewport.top) * self._scale_y / OVERSAMPLING)
        self._image = Image.new("RGB", (OVERSAMPLING * width, OVERSAMPLING * height), background)
        self._draw = ImageDraw.Draw(self._image)

    def to_image(self) -> Image.Image:
        return self._image.reduce(OVERSAMPLING)

    def draw_marker(
        self,
        x: float,
        y: float,
        radius: float,
        fill: str | None,
        outline: str | None = None,
        sides: int = 0,
        rotation: float = 0,
    ) -> None:
        """Draws a circle if `sides` is 0, or else a regular polygon. `rotation` is in degrees."""
        (x, y), radius = self._to_pixels(x, y), max(float(radius * self._scale), 1)
        if sides:
            self._draw.regular_polygon((x, y, radius), sides, rotation, fill, outline, OVERSAMPLING)
        else:
            box = x - radius, y - radius, x + radius, y + radius
            self._draw.ellipse(box, fill, outline, OVERSAMPLING)

    def draw_box(
        self,
        x: float,
        y: float,
        end_x: float,
        end_y: float,
        fill: str | None,
        outline: str | None = None,
    ) -> None:
        xs, ys = zip(self._to_pixels(x, y), self._to_pixels(end_x, end_y), strict=True)
        self._draw.rectangle((min(xs), min(ys), max(xs), max(ys)), fill, outline, OVERSAMPLING)

    def draw_line(self, points: Sequence[Sequence[float]], color: str, width: float = 1) -> None:
        self._draw.line(
            [self._to_pixels(*point) for point in points], color, int(OVERSAMPLING * width)
        )

    def draw_text(
        self,
        x: float,
        y: float,
        text: str,
        color: str = FOREGROUND,
        size: int = 12,
        anchor: str = "mm",
    ) -> None:
        self._draw.text(self._to_pixels(x, y), text, color, load_font(OVERSAMPLING * size), anchor)

    def _to_pixels(self, x: float, y: float) -> tuple[float, float]:
        viewport = self._viewport
        return float((x - viewport.left) * self._scale), float((y - viewport.top) * self._scale_y)


@functools.cache
def load_font(size: int) -> ImageFont.FreeTypeFont:
    """Matplotlib's bundled font, which is always installed and covers accented letters."""
    return ImageFont.truetype(Path(mpl.get_data_path(), "fonts", "ttf", "DejaVuSans.ttf"), size)
