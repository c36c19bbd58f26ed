"""Draw the predicted matches on the first test pairs."""

import numpy as np
import torch
from matplotlib.figure import Figure

from .pairs import Batch
from .views import SIZE, View


def plot_matches(views: list[View], batch: Batch, hard: torch.Tensor) -> Figure:
    figure = Figure(figsize=(8, 4.7), layout="constrained")
    figure.suptitle("Green: correct match. Red: wrong match. White: left unmatched.")
    for pair, axes in enumerate(figure.subplots(2, 2).flat):
        axes.imshow(np.hstack([views[index].image for index in batch.views[pair]]))
        points = SIZE * (batch.points[pair].cpu() + torch.tensor([[[0, 0]], [[1, 0]]]))
        present = batch.present[pair].cpu()
        axes.scatter(*points[present].T, color="white", edgecolors="black", s=25)
        for left, right in hard[pair].nonzero().tolist():
            colour = "lime" if batch.truth[pair, left, right] else "red"
            axes.plot(*points[[0, 1], [left, right]].T, "o-", color=colour, markersize=4, linewidth=1)
        sizes = present.sum(1).tolist()
        axes.set_title(f"{sizes[0]} by {sizes[1]} points, {batch.match_counts[pair]:.0f} matches", fontsize=10)
        axes.set_axis_off()
    return figure
