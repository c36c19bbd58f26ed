"""One bar for each rival's time over the layer's."""

from matplotlib.figure import Figure

from benchmarks.harness import report
from benchmarks.harness.contenders import PAPER


def plot(rows, path):
    rivals = [row for row in rows if not row.ours and row.same_function]
    panels = {
        "The paper's solver": [(row.cell, row) for row in rivals if row.contender == PAPER.name],
        "Other libraries": [(f"{row.contender}: {row.cell}", row) for row in rivals if row.contender != PAPER.name],
    }
    panels = {title: bars for title, bars in panels.items() if bars} or {"No rival ran": []}
    figure = Figure((7 * len(panels), 1.5 + 0.2 * max(map(len, panels.values()))), layout="constrained")
    for axes, (title, bars) in zip(figure.subplots(1, len(panels), squeeze=False)[0], panels.items()):
        for place, (_, row) in enumerate(bars):
            if row.ratio:
                axes.barh(place, row.ratio - 1, left=1, color="tab:blue" if row.ratio >= 1 else "tab:red")
            text = report.times(row.ratio) or (f"failed: {row.failure[:40]}" if row.failure else "glinsat failed")
            axes.text(1.1 * max(row.ratio or 1, 1), place, text, va="center", fontsize=7)
        ratios = [1, *(row.ratio for _, row in bars if row.ratio)]
        axes.axvline(1, color="black", linewidth=0.8)
        axes.set_yticks(range(len(bars)), [label for label, _ in bars], fontsize=7)
        axes.set(xscale="log", xlim=(min(ratios) / 1.5, 5 * max(ratios)), ylim=(len(bars), -1), title=title)
        axes.set_xlabel("Its time over glinsat's")
    figure.savefig(path, dpi=130)
