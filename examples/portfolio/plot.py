"""Draw the weights and the wealth over the test period."""

import numpy as np
import pandas as pd
import torch
from matplotlib.figure import Figure

from .model import PREFERRED_SHARE
from .prices import PAST


def plot_portfolio(
    returns: pd.DataFrame, weights: dict[str, torch.Tensor], preferred: torch.Tensor, stride: int
) -> Figure:
    """Each window's weights apply until the next window's; the last ones apply to the end."""
    held = returns.iloc[PAST:]
    latest = np.minimum(np.arange(len(held)) // stride, len(weights["glinsat"]) - 1)
    daily = {
        method: pd.DataFrame(rows.cpu().numpy()[latest], held.index, held.columns) for method, rows in weights.items()
    }

    figure = Figure(figsize=(9, 5.5), layout="constrained")
    top, bottom = figure.subplots(2, sharex=True)
    shown = daily["glinsat"].loc[:, preferred.numpy()]
    shown = shown.assign(others=1 - shown.sum(axis=1))
    colours = [f"C{i}" for i in range(shown.shape[1] - 1)] + ["0.85"]
    top.stackplot(held.index, shown.T, labels=shown.columns, colors=colours)
    top.axhline(PREFERRED_SHARE, color="black", linestyle="--", label="least preferred share")
    top.set(title="Weights from the layer (first seed)", ylim=(0, 1))
    for method, rows in daily.items():
        bottom.plot((1 + (rows * held).sum(axis=1)).cumprod(), label=method.replace("_", " "), linewidth=1.2)
    bottom.set(title="Wealth, without trading costs")
    for axes in (top, bottom):
        axes.legend(loc="center left", bbox_to_anchor=(1, 0.5), frameon=False)
        axes.margins(x=0)
    return figure
