"""Draws `theta.png`: where a ring of scores lands in a polygon, as theta grows."""

from pathlib import Path

import matplotlib.pyplot as plt
import torch

import glinsat

polygon = glinsat.Constraints(A_le=[[1, 2], [3, -1]], b_le=[2.2, 2.4], A_ge=[2, 1], b_ge=0.4, lower=0, upper=1)
angles = torch.linspace(0, 2 * torch.pi, 241)
scores = torch.stack([angles.cos(), angles.sin()], 1)
outline = glinsat.decode(scores, polygon, integer=False)
thetas = {"binary": (2, 6, 20, 100), "shannon": (0.3, 1, 3, 100), "euclidean": (0.5, 1, 3, 100)}

figure, grid = plt.subplots(3, 4, figsize=(8, 6.2), layout="constrained")
for row, (regularizer, values) in zip(grid, thetas.items()):
    row[0].set_ylabel(regularizer, fontsize=12)
    for axes, theta in zip(row, values):
        axes.fill(*outline.T, facecolor="0.93", edgecolor="0.4")
        x = glinsat.project(scores, polygon, theta, regularizer=regularizer)
        axes.scatter(*x.T, c=angles, cmap="hsv", s=10, zorder=2)
        axes.set(title=f"theta = {theta}", xticks=[], yticks=[], aspect="equal", frame_on=False)
figure.savefig(Path(__file__).with_suffix(".png"), dpi=90)
