"""Plots of numbers, by matplotlib."""

from __future__ import annotations

import io
import logging
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import matplotlib
import numpy as np
from matplotlib import font_manager
from matplotlib.figure import Figure

from pgmlang.errors import printable
from pgmlang.ir.arrays import Floats

Plot = Callable[[Any], object]  # draws on some axes
_BLUE, _MOST_BARS, _MOST_TILES, _MOST_POINTS = "#3a7ca5", 30, 100, 5000
_WIDE_FONTS = ("CJK", "WenQuanYi", "YaHei", "PingFang", "Heiti", "Arial Unicode")


def rendered(plot: Plot, extension: str) -> bytes:
    """In an SVG, text stays text, for the viewer's fonts to show."""
    wide = sorted(
        {font.name for font in font_manager.fontManager.ttflist if any(word in font.name for word in _WIDE_FONTS)}
    )
    settings: Any = {
        "text.parse_math": False,
        "svg.fonttype": "none",
        "svg.hashsalt": "",
        "font.family": ["sans-serif", *wide[:1]],
    }
    settings |= {"axes.spines.top": False, "axes.spines.right": False}
    logging.getLogger("matplotlib.font_manager").setLevel(logging.ERROR)
    with matplotlib.rc_context(settings), warnings.catch_warnings(action="ignore"):
        figure, content = Figure((5.5, 3.5), dpi=144), io.BytesIO()
        plot(figure.subplots())
        figure.savefig(content, format=extension[1:], bbox_inches="tight")
    return content.getvalue()


def bars(numbers: Mapping[str, float]) -> Plot:
    def plot(axes: Any) -> None:
        is_logs = max(numbers.values()) <= 0
        kept = set(sorted(numbers, key=lambda name: -(numbers[name] if is_logs else abs(numbers[name])))[:_MOST_BARS])
        shown = [(printable(name)[:60], number) for name, number in numbers.items() if name in kept]
        axes.figure.set_figheight(0.5 + 0.28 * len(shown))
        axes.bar_label(
            axes.barh(range(len(shown)), [number for _, number in shown], color=_BLUE), fmt="%.3g", padding=3
        )
        axes.set_yticks(range(len(shown)), [name for name, _ in shown])
        axes.margins(x=0.15, y=0.02)
        axes.invert_yaxis()
        axes.set_xlabel(f"the largest {len(shown)} of {len(numbers):,}" if len(shown) < len(numbers) else "")

    return plot


def lines(curves: Mapping[str, Mapping[int, float]], across: str, up: str) -> Plot:
    def plot(axes: Any) -> None:
        for name, points in curves.items():
            axes.plot(
                list(points), list(points.values()), ".-" if len(points) < 50 else "-", label=f" {printable(name)}"
            )
        if any(curves) and len(curves) <= 12:
            axes.legend(frameon=False, fontsize=8)
        axes.set(xlabel=across, ylabel=up)
        axes.xaxis.get_major_locator().set_params(integer=True)

    return plot


def images(tiles: Floats, title: str = "", states: Sequence[str] = ()) -> Plot:
    """(n, rows, columns), side by side. Numbers of both signs get two colours. They may be places in `states`."""

    def plot(axes: Any) -> None:
        shown, across = (
            tiles[:_MOST_TILES],
            int(np.ceil(np.sqrt(1.6 * min(len(tiles), _MOST_TILES)))) if len(tiles) > 1 else 1,
        )
        padded = np.pad(shown, ((0, -len(shown) % across), (0, 1), (0, 1)), constant_values=np.nan)
        sheet = np.block([list(row) for row in padded.reshape(-1, across, *padded.shape[1:])])[:-1, :-1]
        top = float(np.abs(sheet[np.isfinite(sheet)]).max(initial=1e-300))
        scale = (
            {"cmap": "RdBu_r", "vmin": -top, "vmax": top}
            if (shown < 0).any()
            else {"cmap": "Blues", "vmin": 0, "vmax": max(top, 1, len(states) - 1)}
        )
        scale["cmap"] = matplotlib.colormaps[str(scale["cmap"])].with_extremes(bad="#cccccc")
        key = axes.figure.colorbar(axes.imshow(sheet, interpolation="nearest", **scale), shrink=0.8)
        if 0 < len(states) <= 20:
            key.set_ticks(range(len(states)), labels=list(map(printable, states)))
        axes.set_title(
            printable(title) or (f"the first {len(shown)} of {len(tiles):,}" if len(shown) < len(tiles) else "")
        )
        axes.axis("off")

    return plot


def mixture(points: Floats, names: Sequence[str], parts: Sequence[tuple[str, float, Floats]], is_count: bool) -> Plot:
    """(n, 1 or 2) points, as a histogram or a scatter, under each part's name, share and (2, m) curve."""

    def plot(axes: Any) -> None:
        is_narrow = is_count and len(points) > 0 and np.ptp(points) < 100
        if points.shape[1] == 1:
            bins = np.arange(points.min() - 0.5, points.max() + 1) if is_narrow else "sqrt"
            axes.hist(points[:, 0], bins=bins, density=True, color="#d5dbe1")
        else:
            axes.plot(*points[:: 1 + len(points) // _MOST_POINTS].T, ".", color="#8a949e", markersize=3)
        for name, share, curve in parts:
            axes.plot(*curve, ".-" if is_narrow else "-", label=f" {printable(name)} ({share:.0%})")
        axes.set(
            xlabel=printable(names[0]),
            ylabel=printable(names[1]) if len(names) > 1 else "probability" if is_count else "density",
        )
        axes.legend(frameon=False, fontsize=8) if 1 < len(parts) <= 12 else None

    return plot
