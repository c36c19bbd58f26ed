"""Draw one test day: the dispatch under its load curve, and the schedule beside the MILP's."""

import numpy as np
from matplotlib import colormaps
from matplotlib.colors import ListedColormap
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from .dispatch import Operation
from .fleet import HOURS

AGREEMENT_COLOURS = {"off": "white", "on in the MILP only": "C3", "on in ours only": "C1", "on in both": "C0"}


def plot_day(load: np.ndarray, ours: Operation, milp: Operation) -> Figure:
    figure = Figure(figsize=(8, 6), layout="constrained")
    top, bottom = figure.subplots(2, sharex=True)
    hours, units = np.arange(HOURS), len(ours.output)
    top.stackplot(hours, ours.output, colors=colormaps["viridis"](np.linspace(0.2, 1, units)), step="mid")
    top.step(hours, load, "k", where="mid", label="load")
    top.set(ylabel="output of each unit, MW", title=f"Cost against the MILP's: {ours.cost / milp.cost - 1:+.2%}")
    top.legend(loc="upper left")

    agreement = 2 * ours.schedule[:, 0] + milp.schedule[:, 0]
    colours = ListedColormap(list(AGREEMENT_COLOURS.values()))
    bottom.imshow(agreement, cmap=colours, vmin=0, vmax=3, aspect="auto", origin="lower", interpolation="nearest")
    bottom.set(xlabel="hour", ylabel="unit, cheapest first", xlim=(0, HOURS - 1))
    handles = [Patch(facecolor=colour, edgecolor="0.5", label=label) for label, colour in AGREEMENT_COLOURS.items()]
    figure.legend(handles=handles, loc="outside lower center", ncols=4)
    return figure
