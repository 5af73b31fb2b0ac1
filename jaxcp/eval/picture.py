"""Draws an evaluation: the models' losses by position together, and a passkey grid for each."""

from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

_GRIDS_PER_ROW = 3


def draw(models: list[dict[str, Any]], path: Path) -> None:
    has_curves, grids = "loss_by_position" in models[0], [model for model in models if "passkey" in model]
    columns = min(len(grids), _GRIDS_PER_ROW) or 1
    rows = has_curves + -(-len(grids) // columns)
    with matplotlib.rc_context({"text.parse_math": False}):  # a name may hold dollar signs
        figure = Figure(figsize=(max(8, 4 * columns), 4 * rows), layout="constrained")
        cells = figure.add_gridspec(rows, columns)
        if has_curves:
            _draw_curves(figure.add_subplot(cells[0, :]), models)
        for index, model in enumerate(grids, has_curves * columns):
            _draw_grid(figure.add_subplot(cells[index]), model["name"], model["passkey"])
        figure.savefig(path, dpi=110, format="png")


def _draw_curves(axes: Axes, models: list[dict[str, Any]]) -> None:
    lines = []
    for curve in (model["loss_by_position"] for model in models):
        lines += axes.plot(np.add(curve["starts"], curve["ends"]) / 2, curve["losses"], marker="o", markersize=3)
    axes.legend(lines, [model["name"] for model in models])
    axes.set(xlabel="position", ylabel="nats per token", title="Loss by position", xlim=0)
    axes.grid(alpha=0.3)


def _draw_grid(axes: Axes, name: str, grid: dict[str, Any]) -> None:
    accuracy = np.transpose(grid["accuracy"])
    axes.imshow(accuracy, vmin=0, vmax=1, cmap="RdYlBu", alpha=0.7, aspect="auto")
    for (row, column), share in np.ndenumerate(accuracy):
        axes.text(column, row, f"{share:.0%}", ha="center", va="center")
    axes.set_xticks(range(len(grid["lengths"])), [f"{length:,}" for length in grid["lengths"]])
    axes.set_yticks(range(len(grid["depths"])), [f"{depth:.0%}" for depth in grid["depths"]])
    axes.set(xlabel="tokens", ylabel="depth of the key")
    axes.set_title(f"Passkeys found\n{name}", fontsize="medium")
