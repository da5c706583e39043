"""Chart speed-ups: python benchmarks/chart.py RESULT... --out PNG

Each RESULT holds the lines that drafting.py printed for one corpus, and is named after it.
"""

import json
from math import nan
from pathlib import Path
from typing import Annotated

import typer
from matplotlib.figure import Figure

_METHODS = {
    "sidevocab": ("sidevocab, exact", "#0b6e99"),
    "lookup": ("transformers' prompt lookup, tuned", "#b5482a"),
    "ngrams": ("prompt lookup and corpus n-grams", "#d9a441"),
}
_BAR = 0.26


def draw(results: list[Path], out: Annotated[Path, typer.Option()]) -> None:
    figure = Figure(figsize=(7.5, 3.4), layout="constrained")
    axes = figure.subplots()
    corpora = [list(map(json.loads, file.read_text().splitlines())) for file in results]
    for index, (method, (label, colour)) in enumerate(_METHODS.items()):
        best = [
            max((row["speed_up"] for row in rows if row["method"].startswith(method)), default=nan)
            for rows in corpora
        ]
        places = [corpus + _BAR * (index - 1) for corpus in range(len(corpora))]
        axes.bar_label(axes.bar(places, best, _BAR, color=colour, label=label), fmt="%.1f")
    axes.axhline(1, color="0.3", linewidth=0.8)
    axes.set_xticks(range(len(results)), [file.stem for file in results], parse_math=False)
    axes.set_ylabel("Speed of sampling, over the base's")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper center", ncols=len(_METHODS), frameon=False, fontsize=9)
    figure.savefig(out, dpi=130)


if __name__ == "__main__":
    typer.run(draw)
