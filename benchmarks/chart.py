"""Tokens saved against cost, a panel a corpus: python benchmarks/chart.py RESULT... --out PNG"""

import json
from pathlib import Path
from typing import Annotated, Any

import typer
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

_OURS, _PEERS = "#0b6e99", "#b5482a"
_LABEL_HEIGHT = 0.062  # Of the panel.


def draw(results: list[Path], out: Annotated[Path, typer.Option()]) -> None:
    figure = Figure(figsize=(5.8 * len(results), 4.2), layout="constrained")
    for axes, file in zip(figure.subplots(1, len(results), squeeze=False)[0], results, strict=True):
        _panel(axes, json.loads(file.read_text()))
    figure.savefig(out, dpi=130)


def _panel(axes: Axes, result: dict[str, Any]) -> None:
    rows = sorted(result["rows"], key=lambda row: row["cost"])
    right = max(row["tokens_saved"] for row in rows)
    terms = result["rows"][0]["terms"]
    axes.set_title(f"{result['corpus']}, {terms:,} terms", loc="left", parse_math=False)
    axes.set(xlabel="Tokens saved", ylabel="Cost in bits per byte (lower is better)")
    axes.set_xlim(min(0, *(1.1 * row["tokens_saved"] for row in rows)), 2.5 * right)
    axes.set_xticks(
        [tick for tick in axes.get_xticks() if axes.get_xlim()[0] <= tick <= 1.2 * right]
    )
    top = 1.15 * max(10, rows[-1]["cost"])
    axes.set_ylim(min(0, rows[0]["interval"][0]) - 0.03 * top, top)
    axes.hlines(0, axes.get_xlim()[0], 1.1 * right, color="0.6", linewidth=0.8)
    axes.spines[["top", "right"]].set_visible(False)
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter(PercentFormatter(decimals=0))

    height = -1.0
    for row in rows:
        colour = _OURS if row["method"].startswith("sidevocab") else _PEERS
        point = row["tokens_saved"], row["cost"]
        axes.vlines(point[0], *row["interval"], color=colour, linewidth=1)
        axes.plot(*point, "o", color=colour)
        own_height = (axes.transScale + axes.transLimits).transform(point)[1]
        height = max(own_height, height + _LABEL_HEIGHT)
        axes.annotate(
            f"{row['method']}  {row['cost']:+.1f}%",
            point,
            xytext=(1.2 * right, height),
            textcoords=("data", "axes fraction"),
            color=colour,
            va="center",
            arrowprops={"arrowstyle": "-", "color": "0.8", "relpos": (0, 0.5), "shrinkB": 5},
        )


if __name__ == "__main__":
    typer.run(draw)
