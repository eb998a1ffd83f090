"""Matplotlib charts as inline SVG. They know nothing of distgp's records, and show every label as plain text."""

import base64
import functools
import io
import threading
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Concatenate, ParamSpec

import matplotlib.style
import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.colors import LinearSegmentedColormap
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator, NullLocator

from distgp.reporting.page import clipped

P = ParamSpec("P")

TEXT = "#1d2733"
MUTED = "#5c6878"
GREY = "#b8c1cc"
COLOURS = ("#2a66c9", "#ee8a1d", "#1f9d6b", "#d6453d", "#8a5cc7", "#22b3cf", "#d760a8", "#8c6239", "#a3ad1f", "#28364d")
BLUES = LinearSegmentedColormap.from_list("blues", ["#f6f9fe", "#8fb4ec", "#1c4c9c"])
SIGNED = LinearSegmentedColormap.from_list("signed", [COLOURS[1], "#f7f8fa", COLOURS[0]])
#: The largest matrix that shows numbers in its cells, and the largest that names all its rows and columns.
MAX_COUNTED = 10
MAX_NAMED = 24
#: The most characters of a name in a legend or beside a bar, and of an axis label.
NAME_LENGTH = 22
LABEL_LENGTH = 40
#: More bars than this are drawn as lines.
MAX_BARS = 64
#: Matplotlib reads some settings only from its global rcParams, so only one thread at a time may change them.
_STYLE_LOCK = threading.Lock()
_STYLE = {
    "text.parse_math": False,  # A label such as "$5-$10" is not a formula.
    "svg.fonttype": "none",  # The browser has fonts for more scripts than Matplotlib has.
    "svg.hashsalt": "distgp",
    "font.size": 8.5,
    "font.sans-serif": ["DejaVu Sans", "Helvetica", "Arial"],
    "text.color": TEXT,
    "axes.prop_cycle": f"cycler(color={COLOURS})".replace("#", ""),
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": GREY,
    "axes.labelcolor": MUTED,
    "axes.grid": True,
    "axes.axisbelow": True,
    "axes.formatter.useoffset": False,
    "grid.color": "#e1e6ed",
    "grid.linewidth": 0.6,
    "xtick.color": MUTED,
    "ytick.color": MUTED,
    "xtick.major.size": 0,
    "ytick.major.size": 0,
    "lines.linewidth": 1.5,
    "legend.frameon": False,
    "legend.fontsize": 8,
    "legend.handletextpad": 0.4,
    "legend.handlelength": 1.0,
    "legend.columnspacing": 1.0,
}


def chart(draw: Callable[Concatenate[Axes, P], None]) -> Callable[P, str]:
    """Turn a function that draws on its first argument into one that returns the drawing as a data: URI."""

    @functools.wraps(draw)
    def drawn(*args: P.args, **kwargs: P.kwargs) -> str:
        svg = io.BytesIO()
        with _STYLE_LOCK, matplotlib.style.context(["default", _STYLE]), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
            figure = Figure(figsize=(4, 3.1), dpi=160, layout="constrained")
            draw(figure.add_subplot(), *args, **kwargs)
            figure.savefig(svg, format="svg", metadata=dict.fromkeys(["Date", "Creator", "Format", "Type"]))
        return f"data:image/svg+xml;base64,{base64.b64encode(svg.getvalue()).decode()}"

    return drawn


def _per_cent(share: float, _position: float) -> str:
    return f"{100 * share:.4g}%"


def _legend(axes: Axes, handles: Sequence, names: Sequence[object], **style: float) -> None:
    # Matplotlib leaves out a label that begins with an underscore.
    labels = [f" {clipped(name, NAME_LENGTH)}" for name in names]
    columns = 48 // (max(map(len, labels)) + 3)
    axes.figure.legend(handles, labels, loc="outside lower center", ncols=columns, **style)


@chart
def curves(axes: Axes, lines: Mapping[str, list[tuple]], label: str, from_zero: bool = False) -> None:
    """Draw lines of (step, value) pairs. A long line is drawn faintly, under its running mean."""
    handles = []
    for colour, points in zip(COLOURS, lines.values(), strict=False):
        x, y = np.array(points).T
        if radius := len(x) // 50:
            axes.plot(x, y, color=colour, alpha=0.25, linewidth=0.8)
            window = np.ones(2 * radius + 1)
            y = np.convolve(y, window, "same") / np.convolve(np.ones(len(y)), window, "same")
        handles += axes.plot(x, y, color=colour, marker="o" if len(x) < 12 else "", markersize=3)
    axes.set(xlabel="step", ylabel=clipped(label, LABEL_LENGTH))
    axes.xaxis.set_major_locator(MaxNLocator(5, integer=True, steps=[1, 2, 5, 10]))
    if from_zero:
        axes.set_ylim(0, axes.get_ylim()[1] * 1.05)
    if len(lines) > 1:
        _legend(axes, handles, list(lines))


@chart
def bars(axes: Axes, names: Sequence[object], values: Sequence[float], texts: Sequence[str]) -> None:
    """Draw a horizontal bar for each of a few named values, with its text beside it."""
    axes.bar_label(axes.barh(range(len(names)), values, 0.6), texts, padding=4)
    axes.set_yticks(range(len(names)), [clipped(name, NAME_LENGTH) for name in names])
    spare = max(0, 5 - len(names)) / 2
    axes.set(xticks=[], xlim=(0, 1.5 * max(values) or 1), ylim=(len(names) - 0.5 + spare, -0.5 - spare))
    axes.spines["bottom"].set_visible(False)
    axes.grid(False)


@chart
def grouped_bars(axes: Axes, series: Mapping[str, Sequence[float]], x: str, y: str, shares: bool = False) -> None:
    """Draw several series of values side by side, against their indices."""
    handles: list = []
    width = 0.8 / len(series)
    for number, values in enumerate(series.values()):
        if len(values) * len(series) <= MAX_BARS:
            handles.append(axes.bar(np.arange(len(values)) - 0.4 + width * (number + 0.5), values, width))
        else:
            handles += axes.plot(values, drawstyle="steps-mid", linewidth=1)
    axes.set(xlabel=x, ylabel=y, ylim=(0, None))
    if len(values) == 1:
        axes.set_xlim(-0.99, 0.99)
    axes.xaxis.set_major_locator(MaxNLocator(8, integer=True, min_n_ticks=1))
    axes.grid(False, axis="x")
    if shares:
        axes.yaxis.set_major_formatter(_per_cent)
    if len(series) > 1:
        _legend(axes, handles, list(series))


@chart
def log_histogram(axes: Axes, values: np.ndarray, x: str, y: str) -> None:
    """Draw a histogram of whole numbers, with bins that double in width."""
    counts = np.bincount(np.frexp(values)[1])
    first = int(counts.nonzero()[0][0])
    bins = range(first, len(counts))
    axes.bar(bins, counts[first:], 0.9, align="edge", log=True)
    ticks = range(first, len(counts) + 1, len(bins) // 9 + 1)
    axes.set_xticks(ticks, [EngFormatter(places=0, sep="")(2**tick // 2) for tick in ticks])
    axes.set(xlabel=x, ylabel=y, ylim=(0.6, None))
    axes.yaxis.set_major_formatter(EngFormatter(sep=""))
    axes.yaxis.set_minor_locator(NullLocator())
    axes.grid(False, axis="x")


@chart
def parity_plot(axes: Axes, x: np.ndarray, y: np.ndarray, better: np.ndarray, names: tuple, shares: bool) -> None:
    """Draw pairs of scores around the diagonal, coloured by whether `y` is the `better` one."""
    low, high = min(x.min(), y.min()), max(x.max(), y.max())
    margin = 0.08 * (high - low) or 0.05 * abs(high) or 0.05
    limits = (low - margin, high + margin)
    many = len(x) > 200
    axes.plot(limits, limits, color=MUTED, linewidth=0.8, linestyle="--")
    colours = np.where(better, COLOURS[0], COLOURS[3])
    axes.scatter(x, y, 8 if many else 22, colours, alpha=0.55 if many else 0.8, linewidths=0, rasterized=many)
    axes.set(xlabel=clipped(names[0], LABEL_LENGTH), ylabel=clipped(names[1], LABEL_LENGTH), xlim=limits, ylim=limits)
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5, 10]))
        if shares:
            axis.set_major_formatter(_per_cent)


@chart
def calibration(axes: Axes, stated: np.ndarray, observed: np.ndarray, counts: np.ndarray) -> None:
    """Draw observed frequencies against stated probabilities, with dots that are sized by their counts."""
    top = min(1.0, 1.15 * max(stated.max(), observed.max(), 0.01))
    axes.plot((0, top), (0, top), color=MUTED, linewidth=0.8, linestyle="--")
    axes.plot(stated, observed, color=COLOURS[0], linewidth=1)
    axes.scatter(stated, observed, 12 + 110 * np.sqrt(counts / counts.max()), COLOURS[0], linewidths=0, clip_on=False)
    axes.set(xlabel="score", ylabel="came true", xlim=(0, top), ylim=(0, top))
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter(_per_cent)


@chart
def confusion(axes: Axes, counts: np.ndarray, classes: Sequence[object]) -> None:
    """Draw a confusion matrix, with a row for each true class, in per cent of that row."""
    shares = counts / counts.sum(1, keepdims=True).clip(1)
    axes.imshow(shares, cmap=BLUES, vmin=0, vmax=1, aspect="auto", interpolation="none")
    small = len(counts) <= MAX_COUNTED
    for (row, column), share in np.ndenumerate(shares):
        if small and share:
            text = f"{100 * share:.0f}" if share >= 0.005 else "·"
            colour = "white" if share > 0.65 else TEXT
            axes.text(column, row, text, ha="center", va="center", color=colour, in_layout=False)
    ticks = range(0, len(counts), (len(counts) - 1) // MAX_NAMED + 1)
    names = [clipped(classes[tick], 14) for tick in ticks]
    crowded = max(map(len, names)) * len(names) > 34
    slant: dict = {"rotation": 45, "ha": "right", "rotation_mode": "anchor"} if crowded else {}
    axes.set_xticks(ticks, names, **slant)
    axes.set_yticks(ticks, names)
    axes.tick_params(labelsize=8.5 if small else 6)
    axes.set(xlabel="predicted", ylabel="true", frame_on=False)
    axes.grid(False)


@chart
def heatmap(axes: Axes, values: np.ndarray, x: str, y: str, centre: float) -> None:
    """Draw a matrix, with one colour for the values above `centre` and another for those below."""
    span = float(np.abs(values - centre).max()) or 1.0
    image = axes.imshow(values, SIGNED, aspect="auto", interpolation="nearest", vmin=centre - span, vmax=centre + span)
    axes.figure.colorbar(image, aspect=30).outline.set_visible(False)
    axes.set(xlabel=x, ylabel=y, frame_on=False)
    axes.locator_params(integer=True, min_n_ticks=1)
    axes.grid(False)


@chart
def scatter(axes: Axes, points: np.ndarray, labels: np.ndarray, classes: Sequence[object] | None) -> None:
    """Draw [n, 2] points, coloured by their class index, or by their value if `classes` is None.

    A label of NaN means that the point has none. Only the most common classes get colours.
    """
    axes.set_axis_off()
    style: dict = {"s": 9 if len(points) > 300 else 20, "linewidths": 0, "rasterized": True}
    known = ~np.isnan(labels)
    if not known.any():
        axes.scatter(*points.T, **style, alpha=0.7)
    elif classes is None:
        low, high = np.percentile(labels[known], [2, 98])
        axes.scatter(*points[~known].T, color=GREY, **style)
        dots = axes.scatter(points[known, 0], points[known, 1], c=labels[known], vmin=low, vmax=high, **style)
        axes.figure.colorbar(dots, aspect=30).outline.set_visible(False)
    else:
        present, counts = np.unique(labels[known].astype(int), return_counts=True)
        chosen = np.sort(present[np.argsort(-counts, kind="stable")[: len(COLOURS)]])
        rest = ~np.isin(labels, chosen)
        grey = axes.scatter(*points[rest].T, color=GREY, alpha=0.6, **style)
        handles = [axes.scatter(*points[labels == c].T, color=COLOURS[n], **style) for n, c in enumerate(chosen)]
        names = [classes[index] for index in chosen]
        if rest.any():
            handles.append(grey)
            names.append("other" if known[rest].any() else "no label")
        _legend(axes, handles, names, markerscale=1.8)


@chart
def network(axes: Axes, weights: np.ndarray, sizes: np.ndarray) -> None:
    """Draw nodes on a circle, joined by lines whose strength shows their weights, which lie in [0, 1]."""
    count = len(weights)
    angles = 2 * np.pi * np.arange(count) / count
    points = np.stack([np.sin(angles), np.cos(angles)], 1)
    named = count <= MAX_NAMED
    edges = np.argwhere(np.triu(weights, 1))
    strength = weights[*edges.T]
    colours = BLUES(0.15 + 0.85 * strength, alpha=0.6 if named else 0.2)
    widths = (0.3 + 1.2 * strength) if named else 0.3
    axes.add_collection(LineCollection(list(points[edges]), colors=colours, linewidths=widths, rasterized=not named))
    areas = (0.4 + 0.6 * sizes / (sizes.max() or 1)) * min(360, 4500 / count)
    axes.scatter(points[:, 0], points[:, 1], areas, COLOURS[1], edgecolors="white", linewidths=0.8, zorder=3)
    if named:
        for number, (x, y) in enumerate(points):
            axes.text(x, y, str(number), ha="center", va="center", fontsize=7.5)
    axes.set(xlim=(-1.15, 1.15), ylim=(-1.15, 1.15), aspect="equal")
    axes.set_axis_off()
