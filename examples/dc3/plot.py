"""How far each test problem's answer is from its optimum."""

import numpy as np
from matplotlib.figure import Figure


def plot_gaps(gaps: dict[str, np.ndarray]) -> Figure:
    figure = Figure((4.5 * len(gaps), 3.2), layout="constrained")
    for axes, (name, values) in zip(figure.subplots(1, len(gaps)), gaps.items()):
        axes.hist(100 * values, bins=40)
        axes.axvline(100 * values.mean(), color="black", label=f"mean {values.mean():.3%}")
        axes.set(title=name.replace("_", "-"), xlabel="Objective above the optimum, %", ylabel="Test problems")
        axes.legend()
    return figure
