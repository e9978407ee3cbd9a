"""Draws a chart from each JSON file that it is given. Needs matplotlib."""

import argparse
import io
import json
import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from PIL import Image

Rows = list[dict[str, Any]]

OURS = "moe-jax"
BLUE, GREY, ORANGE, INK = "#2a6fb0", "#b4b9bf", "#d9822b", "#30353a"
LIMITS = {"read": "read bandwidth", "float": "float rate", "int8": "exact int8 rate"}
STYLE = {
    "font.size": 9,
    "axes.titlesize": 10,
    "axes.titlelocation": "left",
    "axes.titleweight": "bold",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.spines.bottom": False,
    "axes.edgecolor": GREY,
    "xtick.bottom": False,
    "xtick.labelbottom": False,
    "ytick.left": False,
    "legend.frameon": False,
    "text.color": INK,
    "figure.constrained_layout.use": True,
}


def panels(names: Sequence[str], titles: Sequence[str], row_inches: float) -> tuple[Figure, Any]:
    size = (8, 0.8 + row_inches * len(names))
    figure, (axes,) = plt.subplots(1, len(titles), figsize=size, sharey=True, squeeze=False)
    for panel, title in zip(axes, titles, strict=True):
        panel.set_title(title)
        panel.margins(x=0.14)
    axes[0].set_yticks(range(len(names)), [name.replace("/", ", ") for name in names])
    axes[0].set_ylim(len(names) - 0.5, -0.5)
    return figure, axes


def ratio_bars(panel: Axes, rows: Rows) -> None:
    """Losses are orange, and a line marks a tie."""
    ratios = [row["speedup"] for row in rows]
    colors = [BLUE if ratio >= 1 else ORANGE for ratio in ratios]
    panel.barh(range(len(rows)), ratios, 0.62, color=colors)
    for y, ratio in enumerate(ratios):
        beside(panel, f"{ratio:.1f}x", max(ratio, 1), y)
    panel.axvline(1, color=INK, linewidth=0.6)


def beside(panel: Axes, text: str, x: float, y: float) -> None:
    panel.annotate(text, (x, y), (4, 0), textcoords="offset points", va="center")


def paired_bars(panel: Axes, series: dict[str, tuple[list[float], list[str]]]) -> None:
    """Two series of values with their labels: the first in blue, the second in grey."""
    for name, shift, color in zip(series, (-0.2, 0.2), (BLUE, GREY), strict=True):
        values, labels = series[name]
        bars = panel.barh([y + shift for y in range(len(values))], values, 0.38, color=color)
        bars.set_label(name)
        panel.bar_label(bars, labels, padding=4, fontsize=8)
    panel.figure.legend(loc="outside upper right", ncols=2)


def bench(rows: Rows) -> Figure:
    titles = ["Share of the machine's limit", "Times as fast as plain JAX"]
    figure, (shares, ratios) = panels([row["workload"] for row in rows], titles, 0.32)
    shares.barh(range(len(rows)), 1, 0.62, color="#e9ebed")
    shares.barh(range(len(rows)), [row["share"] for row in rows], 0.62, color=BLUE)
    for y, row in enumerate(rows):
        beside(shares, f"{row['share']:.0%} of {LIMITS[row['limit']]}", max(row["share"], 1), y)
    shares.set_xlim(0, 2.1)
    ratio_bars(ratios, rows)
    return figure


def pytorch(rows: Rows) -> Figure:
    names = [f"{row['workload']} ({row['fastest']})" for row in rows]
    figure, (panel,) = panels(names, ["Times as fast as PyTorch's fastest form"], 0.32)
    ratio_bars(panel, rows)
    return figure


def scaling(rows: Rows) -> Figure:
    names = [row["workload"].replace("-", " ").replace("/", "/10x ") for row in rows]
    figure, (panel,) = panels(names, ["Growth at ten times the size"], 0.38)
    ratios = {name: [row[f"{name}_ratio"] for row in rows] for name in ("time", "work")}
    paired_bars(panel, {k: (values, [f"{v:.1f}x" for v in values]) for k, values in ratios.items()})
    return figure


def generation(rows: Rows) -> Figure:
    """Rates differ a hundredfold between phases, so each pair is drawn relative to the peer."""
    ours, theirs = [], []
    for row in rows:
        rates = {name: statistics.median(r) for name, r in row["tokens_per_second"].items()}
        ours.append(rates[OURS])
        theirs.append(rates[row["fastest"]])
    ratios = [a / b for a, b in zip(ours, theirs, strict=True)]
    names = [f"{r['model'].rpartition('/')[2]}\n{r['weights']}, {r['phase']}" for r in rows]
    figure, (panel,) = panels(names, ["Tokens per second, relative to the faster peer"], 0.46)
    labels = [f"{rate:,.1f} ({ratio:.2f}x)" for rate, ratio in zip(ours, ratios, strict=True)]
    peers = [row["fastest"].partition(",")[0] for row in rows]
    peer = (
        [1.0] * len(rows),
        [f"{rate:,.1f} ({name})" for rate, name in zip(theirs, peers, strict=True)],
    )
    paired_bars(panel, {OURS: (ratios, labels), "the faster peer, at its best setting": peer})
    panel.margins(x=0.2)
    return figure


CHARTS = {
    bench: "moe-jax bench --json",
    pytorch: "peers/pytorch_peer.py",
    scaling: "ops/scaling.py",
    generation: "peers/cpu_generation.py --json",
}


def save(figure: Figure, path: Path) -> None:
    """With a palette, which makes the file a third of the size."""
    figure.savefig(drawn := io.BytesIO(), dpi=130, format="png")
    Image.open(drawn).convert("RGB").quantize(128, Image.Quantize.MAXCOVERAGE).save(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for draw, source in CHARTS.items():
        parser.add_argument(f"--{draw.__name__}", type=Path, metavar="FILE", help=f"from {source}")
    parser.add_argument("--out", type=Path, default=Path(__file__).parents[1] / "docs")
    args = parser.parse_args()
    files = {draw: file for draw in CHARTS if (file := getattr(args, draw.__name__))}
    if not files:
        parser.error("name at least one JSON file")
    plt.rcParams.update(STYLE)
    for draw, file in files.items():
        try:
            rows = json.loads(file.read_text())["rows"]
            if wrong := [row["workload"] for row in rows if row.get("failure")]:
                parser.error(f"{file} has wrong results: {', '.join(wrong)}")
            save(draw(rows), path := args.out / f"performance_{draw.__name__}.png")
        except OSError as error:
            parser.error(str(error))
        except (KeyError, TypeError, ValueError) as error:
            parser.error(f"{file} is not from {CHARTS[draw]}: {error!r}")
        print(path)


if __name__ == "__main__":
    main()
