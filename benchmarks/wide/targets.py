"""The project's speed targets, beside what one run measured. A target whose sections did not run is left out."""

import operator
import statistics

from benchmarks.harness import contenders, report
from benchmarks.harness.cells import BASELINE
from benchmarks.wide import peers, solvers

BOUNDS = {"at least": (operator.ge, min), "at most": (operator.le, max)}
GENERAL = "families", "batch", "size", "theta", "dtype", "data"


def target_table(rows):
    lines = [line for line in _targets(rows) if line]
    return report.markdown(("Measure", "Target", "Measured", "Met"), lines)


def _targets(rows):
    def named(names, *sections):
        names = [getattr(name, "name", name) for name in names]
        return [row for row in rows if row.contender in names and row.section in (sections or [row.section])]

    def ratios(names, *sections):
        return [(row, row.ratio) for row in named(names, *sections)]

    def inverted(names, *sections):
        return [(row, ratio and 1 / ratio) for row, ratio in ratios(names, *sections)]

    def measured(field, *sections):
        ours = [row for row in rows if row.section in sections and row.ours and row.contender != BASELINE]
        return [(row, None if row.failure else getattr(row, field)) for row in ours]

    yield _mean("Speed-up over the paper's solver, headline sets", 1200, ratios([contenders.PAPER], "headline"))
    yield _mean("Speed-up over the baseline on other sets, batches and `theta`", 2, ratios([BASELINE], *GENERAL))
    timed = [(row, ratio) for row, ratio in ratios([BASELINE]) if row.section != "startup"]
    yield _worst("Speed-up over the baseline in any cell", "at least", 1, timed)
    yield _worst("Speed-up over the baseline, Birkhoff matrices", "at least", 2.5, ratios([BASELINE], "birkhoff"))
    yield _worst("Speed-up over the baseline, dense rows", "at least", 2, ratios([BASELINE], "dense"))
    yield _worst("Time over an empty autograd.Function's", "at most", 3, inverted([contenders.EMPTY], "overhead"))
    yield _worst("Gradients to every field, over a plain call", "at most", 1.6, ratios([contenders.DATA_GRADIENTS]))
    yield _worst("Time of `project` over the Module's", "at most", 1.1, ratios([contenders.PROJECT]))
    for name, field in dict(time="seconds", memory="peak_bytes").items():
        values = measured(field, "growth")
        growth = [
            (row, small and large and large / small) for (_, small), (row, large) in zip(values[::2], values[1::2])
        ]
        yield _worst(f"Ten times the batch, blocks or rows: {name}", "at most", 12, growth)
    yield _worst("Two threads against one", "at least", 1.8, measured("ratio", "threads")[1::2])
    routes = *contenders.ROUTES, contenders.CG, contenders.ACTIVE_SET
    yield _worst('Time of "auto" over a forced route\'s', "at most", 1.5, inverted(routes))
    yield _worst("Time with masks over the time without", "at most", 1.5, ratios([contenders.MASKED]))
    yield _worst("Large sparse sets, over Clarabel's time", "at most", 2, inverted([solvers.CLARABEL_UNSEEN]))
    yield _worst("Large sparse sets, MB", "at most", 2e8, measured("peak_bytes", "sparse"), report.megabytes)
    yield _worst("A model in MPS form", "at most", 2, measured("seconds", "netlib"), report.duration)
    yield _worst("One matrix of 1,000 by 1,000", "at most", 1, measured("seconds", "huge"), report.duration)
    yield _worst("Speed-up over Sinkhorn under jax.jit", "at least", 2, ratios([peers.SINKHORN]))
    yield _worst("Time over torch.softmax's", "at most", 3, inverted([peers.SOFTMAX]))
    yield _worst("Time over entmax's sparsemax's", "at most", 1, inverted([peers.SPARSEMAX]))
    rivals = solvers.DAQP, solvers.PIQP, solvers.PINET
    for section, label in dict(dc3="DC3", safety="safety layers", power="power flow").items():
        yield _worst(f"Speed-up over DAQP, PIQP and Pinet, {label}", "at least", 2, ratios(rivals, section))
    trios = zip(*(ratios([rival], "single") for rival in (solvers.CLARABEL, solvers.PIQP, contenders.EMPTY)))
    single = [(row, a and b and 1 / max(min(a, b), 3 * empty)) for (_, a), (row, b), (_, empty) in trios]
    yield _worst("Batch 1, over the faster of Clarabel and PIQP, or over 3 empty Functions", "at most", 1, single)
    for step, goal in (("first call", 0.45), ("whole tour", 1 / 3)):
        compiling = [(row, ratio) for row, ratio in inverted([BASELINE], "startup") if step in row.cell]
        yield _worst(f"Empty cache, {step}, over the baseline's", "at most", goal, compiling)
    forced = {BASELINE, *(route.name for route in routes)}
    failures = sum(bool(row.failure) for row in rows if row.ours and row.contender not in forced)
    yield "Rows in which glinsat failed", "0", str(failures), _verdict(not failures)


def _mean(measure, goal, values):
    known = [value for _, value in values if value]
    if not known:
        return None
    mean = statistics.geometric_mean(known)
    text = f"{report.times(mean)} over {len(known)} of {len(values)} cells"
    return f"{measure} (geometric mean)", f"at least {goal:g}x", text, _verdict(mean >= goal)


def _worst(measure, bound, goal, values, show=report.times):
    """`values` pairs each row with its figure, which is None if a run failed."""
    if not values:
        return None
    meets, pick = BOUNDS[bound]
    known = [(row, value) for row, value in values if value]
    if not known:
        return measure, f"{bound} {show(goal)}", "no figure", "unknown"
    row, value = pick(known, key=operator.itemgetter(1))
    counts = f"met in {sum(meets(figure, goal) for _, figure in known)} of {len(known)}"
    counts += f", and {len(values) - len(known)} with no figure" if len(known) < len(values) else ""
    text = f"worst {show(value)} ({row.cell}; {row.contender}); {counts}"
    return measure, f"{bound} {show(goal)}", text, _verdict(meets(value, goal))


def _verdict(met):
    return "yes" if met else "no"
