"""Draw the first test instances' paths, and the layer's output for the first."""

from matplotlib.figure import Figure

from .model import END, PRIORITY, START

SHOWN = 3


def plot_tours(cities, variants: dict[str, tuple]) -> Figure:
    """`variants` maps each name to its deadline, its paths and the layer's outputs."""
    figure = Figure(figsize=(10, 2.7 * len(variants)), layout="constrained")
    rows = figure.subplots(len(variants), SHOWN + 1, squeeze=False)
    for row, (name, (deadline, paths, visits)) in zip(rows, variants.items()):
        row[0].imshow(visits[0, paths[0]].cpu().numpy(), cmap="Blues", vmin=0, vmax=1)
        row[0].set(title=f"{name}: layer output", xlabel="step", ylabel="city, in path order", xticks=[], yticks=[])
        marks = {"start": (START, "gs"), "end": (END, "rs")} | ({"priority": (PRIORITY, "m*")} if deadline else {})
        for axes, points, path in zip(row[1:], cities.cpu(), paths.cpu()):
            axes.plot(*points[path].T.numpy(), "o-", markersize=4)
            for label, (city, style) in marks.items():
                axes.plot(*points[city], style, markersize=10, label=label)
            length = points[path].diff(dim=0).norm(dim=1).sum()
            axes.set(title=f"length {length:.2f}", xticks=[], yticks=[], xlim=(-0.05, 1.05), ylim=(-0.05, 1.05))
    figure.legend(*rows[-1, -1].get_legend_handles_labels(), loc="outside lower center", ncols=3)
    return figure
