"""Draws an evaluation: the models' losses by position, their LongPPL, and a grid for each model and task."""

from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from jaxcp.eval.tasks import HEADINGS

_GRIDS_PER_ROW = 3


def draw(models: list[dict[str, Any]], path: Path) -> None:
    panels = [panel for key, panel in (("loss_by_position", _draw_curves), ("longppl", _draw_bars)) if key in models[0]]
    grids = [(task, model) for task in models[0] if task in HEADINGS for model in models]
    # Several models are side by side, and so are the tasks of a single model.
    columns = min(len(models) if len(models) > 1 else len(grids), _GRIDS_PER_ROW) if grids else 1
    rows = len(panels) + -(-len(grids) // columns)
    with matplotlib.rc_context({"text.parse_math": False}):  # a name may hold dollar signs
        figure = Figure(figsize=(max(8, 4 * columns), 4 * rows), layout="constrained")
        cells = figure.add_gridspec(rows, columns)
        for row, panel in enumerate(panels):
            panel(figure.add_subplot(cells[row, :]), models)
        for index, (task, model) in enumerate(grids, len(panels) * columns):
            _draw_grid(figure.add_subplot(cells[index]), f"{HEADINGS[task].capitalize()}\n{model['name']}", model[task])
        figure.savefig(path, dpi=110, format="png")


def _draw_curves(axes: Axes, models: list[dict[str, Any]]) -> None:
    lines = []
    for curve in (model["loss_by_position"] for model in models):
        lines += axes.plot(np.add(curve["starts"], curve["ends"]) / 2, curve["losses"], marker="o", markersize=3)
    axes.legend(lines, [model["name"] for model in models])
    axes.set(xlabel="position", ylabel="nats per token", title="Loss by position", xlim=0)
    axes.grid(alpha=0.3)


def _draw_bars(axes: Axes, models: list[dict[str, Any]]) -> None:
    results = [model["longppl"] for model in models]
    count, evaluator = results[0]["key_tokens"], results[0]["evaluator"]
    axes.set_title(f"Loss on the {count:,} key tokens of {evaluator}")
    if not count:
        axes.text(0.5, 0.5, "There are no key tokens, so there is no LongPPL.", ha="center", va="center")
        axes.set(xticks=[], yticks=[])
        return
    colours = [f"C{index}" for index in range(len(models))]  # those of the models' curves
    bars = axes.barh(range(len(models)), [result["loss"] for result in results], color=colours)
    axes.bar_label(bars, [f"LongPPL {result['perplexity']:.4g}" for result in results], padding=4)
    axes.legend(bars, [model["name"] for model in models])
    axes.set(xlabel="nats per token", yticks=[])
    axes.margins(x=0.25, y=0.4)
    axes.invert_yaxis()


def _draw_grid(axes: Axes, title: str, grid: dict[str, Any]) -> None:
    accuracy = np.transpose(grid["accuracy"])
    axes.imshow(accuracy, vmin=0, vmax=1, cmap="RdYlBu", alpha=0.7, aspect="auto")
    for (row, column), share in np.ndenumerate(accuracy):
        axes.text(column, row, f"{share:.0%}", ha="center", va="center")
    axes.set_xticks(range(len(grid["lengths"])), [f"{length:,}" for length in grid["lengths"]])
    axes.set_yticks(range(len(grid["depths"])), [f"{depth:.0%}" for depth in grid["depths"]])
    axes.set(xlabel="tokens", ylabel="depth")
    axes.set_title(title, fontsize="medium")
