"""The style of all figures. It needs neither a display nor pyplot."""

import io
from collections.abc import Sequence
from contextlib import AbstractContextManager

import matplotlib as mpl
import matplotlib.style
from matplotlib.figure import Figure

# Six colours of the colour-blind-safe Okabe-Ito palette, then three of Paul Tol's.
PALETTE = (
    "#0072B2",
    "#E69F00",
    "#CC79A7",
    "#009E73",
    "#56B4E9",
    "#D55E00",
    "#332288",
    "#999933",
    "#882255",
)
PAGE_WIDTH = 6.75
"""Inches: the text width of a two-column paper."""
FIGURE_FORMATS = ("png", "pdf")


def get_colors(count: int) -> list[str]:
    if count <= len(PALETTE):
        return list(PALETTE[:count])
    return [mpl.colors.to_hex(mpl.colormaps["turbo"]((i + 0.5) / count)) for i in range(count)]


def format_task_title(env: str, label: str) -> str:
    """Prefixes SMAX maps, whose names equal those of the StarCraft II maps."""
    return f"SMAX {label}" if env == "smax" else label


def use_paper_style() -> AbstractContextManager:
    return matplotlib.style.context(
        [
            "default",
            {
                "text.parse_math": False,  # Names may contain dollar signs.
                "font.size": 8,
                "axes.titlesize": 9,
                "axes.spines.top": False,
                "axes.spines.right": False,
                "axes.axisbelow": True,
                "grid.color": "0.9",
                "legend.frameon": False,
                "lines.linewidth": 1.5,
                "figure.constrained_layout.use": True,
                "pdf.fonttype": 42,  # Publishers reject Type 3 fonts.
            },
        ]
    )


def encode_figure(
    figure: Figure, stem: str, formats: Sequence[str] = FIGURE_FORMATS, dpi: int = 200
) -> dict[str, bytes]:
    """The contents of the figure's file in each format, by file name."""
    files = {}
    for file_format in formats:
        buffer = io.BytesIO()
        figure.savefig(buffer, format=file_format, dpi=dpi)
        figure.set_layout_engine("none")  # Later formats reuse the first format's layout.
        files[f"{stem}.{file_format}"] = buffer.getvalue()
    return files
