"""Draw the learnt dispatch and line loadings beside HiGHS's for one load, and the cost gaps for all."""

import numpy as np
from matplotlib.figure import Figure

from .grid import Grid


def plot_dispatch(grid: Grid, ours: tuple, best: tuple, loads: np.ndarray) -> Figure:
    """`ours` and `best` each hold the dispatch, flows and cost of every sample."""
    figure = Figure(figsize=(11, 3.6), layout="constrained")
    outputs, lines, gaps = figure.subplots(1, 3)
    totals = grid.base * loads.sum(1)
    peak = totals.argmax()
    for axes, part, scale, title in (
        (outputs, 0, grid.base, "Generators at the highest load, MW"),
        (lines, 1, 1 / grid.rating, "Flows as a share of the rating"),
    ):
        axes.axline((0, 0), slope=1, color="0.8", zorder=0)
        axes.scatter(scale * best[part][peak], scale * ours[part][peak], s=10)
        axes.set(xlabel="HiGHS", ylabel="network and layer", title=title)
    gaps.scatter(totals / 1000, 100 * (ours[2] / best[2] - 1), s=10)
    gaps.set(xlabel="total load, GW", ylabel="cost above HiGHS's, %", title=grid.name)
    return figure
