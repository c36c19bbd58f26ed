"""Constraint families, as the keywords of `glinsat.Constraints`."""

import numpy as np
import scipy.sparse as sp

from examples.dc3 import data as dc3_data

UNIT_BOX = dict(lower=0.0, upper=1.0)


def _margins(p, q):
    cells = np.arange(p * q)
    return sp.csr_array((np.ones(2 * p * q), (np.r_[cells // q, p + cells % q], np.r_[cells, cells])))


def tour(cities=20):
    """A path with fixed ends, and a city that must come early. It has redundant rows and no interior."""
    cells = np.r_[0, cities**2 - 1, cities + np.arange(min(6, cities - 1))]
    pins = sp.csr_array((np.ones(len(cells)), (np.arange(len(cells)).clip(max=2), cells)), (3, cities**2))
    return dict(A_eq=sp.vstack([_margins(cities, cities), pins]), b_eq=np.ones(2 * cities + 3)) | UNIT_BOX


def matching(p=20, q=24, pairs=14):
    rows = dict(A_le=_margins(p, q), b_le=np.ones(p + q), A_eq=np.ones((1, p * q)), b_eq=np.full(1, float(pairs)))
    return rows | UNIT_BOX


def portfolio(assets=493):
    preferred = 1.0 * (np.arange(assets) < 5)
    return dict(A_ge=preferred[None], b_ge=np.full(1, 0.5), A_eq=np.ones((1, assets)), b_eq=np.ones(1)) | UNIT_BOX


def commitment(units=4, periods=24, seed=0):
    """On, start and stop for each generator and period, with minimum up and down times."""
    rng, eye = np.random.default_rng(seed), sp.eye_array(periods)
    windows = {span: sp.csr_array(np.tri(periods) - np.tri(periods, k=-span)) for span in (1, 2, 4, 8, 24)}
    draws = [(*rng.choice(list(windows), 2), rng.integers(2)) for _ in range(units)]
    up, down = (sp.block_diag([windows[draw[side]] for draw in draws]) for side in (0, 1))
    same = sp.eye_array(units * periods)
    change = sp.kron(sp.eye_array(units), eye - sp.eye_array(periods, k=-1), format="csr")
    initial = np.outer([draw[2] for draw in draws], np.arange(periods) == 0).ravel()
    limits = sp.block_array([[-same, up, None], [same, None, down]], format="csr")
    rows = dict(A_le=limits, b_le=np.repeat([0.0, 1.0], units * periods))
    return rows | dict(A_eq=sp.hstack([change, -same, same], format="csr"), b_eq=1.0 * initial) | UNIT_BOX


def dense(n=100, rows=50, seed=0, decades=0.0):
    """Signed random rows, half of them equalities, over a box whose widths span `decades`."""
    rng = np.random.default_rng(seed)
    width = 10 ** (decades * (rng.random(n) - 0.5))
    lower = -rng.random(n) * width
    inside = lower + width * rng.uniform(0.05, 0.95, n)
    A_eq, A_le = rng.standard_normal((2, rows, n))
    A_eq *= 10 ** (decades * rng.uniform(-1, 1, (rows, 1)))
    b_le = A_le @ inside + rng.uniform(0.1, 1, rows)
    return dict(A_le=A_le, b_le=b_le, A_eq=A_eq, b_eq=A_eq @ inside, lower=lower, upper=lower + width)


def flow(nodes=60, arcs=240, seed=0):
    """A ring with random chords, capacities from 1 to 5, and supplies that some flow meets."""
    rng = np.random.default_rng(seed)
    tail = np.r_[np.arange(nodes), rng.integers(nodes, size=arcs - nodes)]
    head = (tail + np.r_[np.ones(nodes, int), rng.integers(1, nodes, arcs - nodes)]) % nodes
    incidence = sp.csr_array((np.repeat([1.0, -1.0], arcs), (np.r_[tail, head], np.tile(np.arange(arcs), 2))))
    capacity = rng.uniform(1, 5, arcs)
    return dict(A_eq=incidence, b_eq=incidence @ (capacity * rng.uniform(0.1, 0.6, arcs)), lower=0.0, upper=capacity)


def storage(periods=96):
    """A battery's signed power and its charge, with losses, ramp limits and a charge to end on."""
    eye, before = sp.eye_array(periods), sp.eye_array(periods, k=-1)
    ramps = sp.hstack([(eye - before).tocsr()[1:], sp.csr_array((periods - 1, periods))], format="csr")
    final = sp.csr_array(([1.0], ([0], [2 * periods - 1])), (1, 2 * periods))
    return dict(
        A_eq=sp.hstack([-0.25 * eye, eye - 0.999 * before], format="csr"),
        b_eq=4.0 * (np.arange(periods) == 0),
        A_le=ramps,
        b_le=np.full(periods - 1, 1.5),
        A_ge=sp.vstack([ramps, final], format="csr"),
        b_ge=np.r_[np.full(periods - 1, -1.5), 4.0],
        lower=np.repeat([-2.0, 0.5], periods),
        upper=np.repeat([2.0, 8.0], periods),
    )


def ranking(items=24, groups=3):
    """A stochastic ranking in which each group of items gets at least 90% of its share of the exposure."""
    exposure = 1 / np.log2(2 + np.arange(items))
    members = np.arange(items) % groups == np.arange(groups)[:, None]
    rows = dict(A_ge=np.kron(members, exposure), b_ge=0.9 * exposure.sum() * members.mean(1))
    return rows | dict(A_eq=_margins(items, items), b_eq=np.ones(2 * items)) | UNIT_BOX


def routing(tokens=64, experts=8):
    """Each token picks two experts, and no expert takes more than 1.25 times its share."""
    margins = _margins(tokens, experts)
    rows = dict(A_le=margins[tokens:], b_le=np.full(experts, 2.5 * tokens / experts))
    return rows | dict(A_eq=margins[:tokens], b_eq=np.full(tokens, 2.0)) | UNIT_BOX


def long_short(assets=200, sectors=10, factors=4, seed=0):
    """A book of longs and shorts of up to 5% each, neutral in every sector, with limits on its factor exposures."""
    members = np.arange(assets) % sectors == np.arange(sectors)[:, None]
    loadings, limit = np.random.default_rng(seed).standard_normal((factors, assets)), np.full(factors, 0.1)
    rows = dict(A_le=loadings, b_le=limit, A_ge=loadings, b_ge=-limit, A_eq=1.0 * members, b_eq=np.zeros(sectors))
    return rows | dict(lower=-0.05, upper=0.05)


def assignment(side=20):
    return dict(A_eq=_margins(side, side), b_eq=np.ones(2 * side)) | UNIT_BOX


def simplex(n=1000):
    return dict(A_eq=np.ones((1, n)), b_eq=np.ones(1)) | UNIT_BOX


def transport(side=1000, seed=0):
    marginals = np.random.default_rng(seed).uniform(0.5, 1.5, (2, side))
    return assignment(side) | dict(b_eq=(marginals / marginals.mean(1, keepdims=True)).ravel())


def dc3(n=100, batch=128):
    """The benchmark of Donti, Rolnick and Kolter (2021): free variables, and a right-hand side for each sample."""
    data = dc3_data.generate(n)
    return dict(A_eq=data.A, b_eq=data.inputs[:batch], A_le=data.G, b_le=data.h, lower=-np.inf, upper=np.inf)


def safety(n=4, rows=40, batch=None, seed=0):
    """A few controls inside many half-spaces around a safe point. With `batch`, each sample has its own."""
    rng, shape = np.random.default_rng(seed), (rows,) if batch is None else (batch, rows)
    normals = rng.standard_normal((*shape, n))
    normals /= np.linalg.norm(normals, axis=-1, keepdims=True)
    return dict(A_le=normals, b_le=rng.uniform(0.3, 1.5, shape), lower=-2.0, upper=2.0)


def power_flow(buses=300, batch=128, seed=0):
    """Generators on a random grid, whose line limits are written with dense shift factors. Loads are per sample."""
    rng, generators = np.random.default_rng(seed), buses * 23 // 100
    incidence = flow(buses, buses * 137 // 100, seed)["A_eq"].toarray()
    weighted = incidence.T * rng.uniform(0.5, 2, (incidence.shape[1], 1))
    factors = weighted @ np.linalg.pinv(incidence @ weighted)
    shifts, capacity = factors[:, rng.choice(buses, generators, replace=False)], rng.uniform(1, 3, generators)
    loads = rng.dirichlet(np.full(buses, 2.0)) * capacity.sum() / 2 * rng.uniform(0.9, 1.1, (batch, buses))
    drawn, demand = loads @ factors.T, loads.sum(1, keepdims=True)
    limit = np.abs(demand * (shifts @ capacity) / capacity.sum() - drawn).max(0) + rng.uniform(0.1, 2, len(shifts))
    rows = dict(A_le=shifts, b_le=drawn + limit, A_ge=shifts, b_ge=drawn - limit)
    return rows | dict(A_eq=np.ones((1, generators)), b_eq=demand, lower=0.0, upper=capacity)


def epigraph(rows=20_000):
    """`x[i] <= t` for every `i`."""
    return dict(A_le=sp.hstack([sp.eye_array(rows), -np.ones((rows, 1))], format="csr"), b_le=np.zeros(rows)) | UNIT_BOX


def peak_shaving(hours=8760, seed=0):
    """A battery's power and charge, and one variable for the peak that is drawn from the grid."""
    eye, nothing = sp.eye_array(hours), sp.csr_array((hours, hours))
    load = 1 + 0.5 * np.sin(np.arange(hours) * np.pi / 12) + 0.3 * np.random.default_rng(seed).random(hours)
    return dict(
        A_eq=sp.hstack([-eye, eye - 0.999 * sp.eye_array(hours, k=-1), sp.csr_array((hours, 1))], format="csr"),
        b_eq=2.0 * (np.arange(hours) == 0),
        A_le=sp.hstack([eye, nothing, -np.ones((hours, 1))], format="csr"),
        b_le=-load,
        lower=np.r_[np.repeat([-1.0, 0.0], hours), 0],
        upper=np.r_[np.repeat([1.0, 4.0], hours), 4],
    )


def cvar(assets=30, scenarios=2000, seed=0):
    """Weights, a threshold, and each scenario's loss beyond it. The mean of the worst 5% of losses is limited."""
    returns = 0.05 + 0.2 * np.random.default_rng(seed).standard_normal((scenarios, assets))
    beyond = sp.hstack([sp.csr_array(-returns), -np.ones((scenarios, 1)), -sp.eye_array(scenarios)])
    limit, budget = np.r_[np.zeros(assets), 1, np.full(scenarios, 20 / scenarios)], np.arange(beyond.shape[1]) < assets
    rows = dict(A_le=sp.vstack([beyond, limit[None]], format="csr"), b_le=np.r_[np.zeros(scenarios), 0.1])
    return rows | dict(
        A_eq=1.0 * budget[None], b_eq=np.ones(1), lower=-1.0 * (np.arange(len(limit)) == assets), upper=1.0
    )


def facilities(sites=20, customers=300):
    """Each customer is served once, by sites that are open. A quarter of the sites may open."""
    pairs = sites * customers
    serving = sp.hstack([sp.eye_array(pairs), -_margins(customers, sites)[customers:].T])
    opening = np.r_[np.zeros(pairs), np.ones(sites)]
    rows = dict(A_le=sp.vstack([serving, opening[None]], format="csr"), b_le=np.r_[np.zeros(pairs), sites / 4])
    served = sp.hstack([_margins(customers, sites)[:customers], sp.csr_array((customers, sites))], format="csr")
    return rows | dict(A_eq=served, b_eq=np.ones(customers)) | UNIT_BOX


def tangled(rows=100_000, seed=0):
    """One connected system with no small separator, so its factor fills in under every ordering."""
    rng, own = np.random.default_rng(seed), np.arange(rows)
    columns = np.c_[own, (own + 1) % rows, rows + own, rng.integers(2 * rows, size=(rows, 2))]
    values = rng.uniform(0.5, 1.5, columns.shape) * rng.choice([-1, 1], columns.shape)
    A_eq = sp.csr_array((values.ravel(), (own.repeat(columns.shape[1]), columns.ravel())), (rows, 2 * rows))
    return dict(A_eq=A_eq, b_eq=A_eq @ rng.uniform(0.2, 0.8, 2 * rows)) | UNIT_BOX


def with_own_limits(case, batch, seed=0):
    """The case stretched by another factor for each sample, so right-hand sides and bounds are per sample."""
    stretch = np.random.default_rng(seed).uniform(0.8, 1.2, (batch, 1))
    return {key: field if key.startswith("A_") else stretch * field for key, field in case.items()}


def with_own_matrices(case, batch, seed=0):
    """The case with its rows in other units for each sample, so matrices and right-hand sides are per sample."""
    rng, changed = np.random.default_rng(seed), {}
    for kind in (key[2:] for key in case if key.startswith("A_")):
        units = rng.uniform(0.5, 2, (batch, len(case[f"b_{kind}"])))
        changed[f"A_{kind}"] = units[..., None] * sp.csr_array(case[f"A_{kind}"]).toarray()
        changed[f"b_{kind}"] = units * case[f"b_{kind}"]
    return case | changed


def of_sample(case, sample):
    """The case that one sample of a batch sees."""
    return {key: field[sample] if np.ndim(field) > 1 + key.startswith("A_") else field for key, field in case.items()}


def two_sided(case, dense=False):
    """One sample as `low <= (x, A x) <= high`. A matrix that limits both sides is listed once."""
    blocks = [(case["A_eq"], case["b_eq"], case["b_eq"])] if "A_eq" in case else []
    paired = "A_le" in case and case["A_le"] is case.get("A_ge")
    blocks += [(case["A_le"], case["b_ge"] if paired else -np.inf, case["b_le"])] if "A_le" in case else []
    blocks += [(case["A_ge"], case["b_ge"], np.inf)] if "A_ge" in case and not paired else []
    A = sp.vstack([sp.csr_array(block[0]) for block in blocks], format="csr")
    low, high = (
        np.concatenate(
            [np.broadcast_to(case[bound], size(case)), *(np.broadcast_to(b[side], b[0].shape[0]) for b in blocks)]
        )
        for side, bound in ((1, "lower"), (2, "upper"))
    )
    return A.toarray() if dense else A, low, high


def size(case):
    return next(case[key].shape[-1] for key in ("A_eq", "A_le", "A_ge") if key in case)


def row_count(case):
    return sum(case[key].shape[-2] for key in ("A_eq", "A_le", "A_ge") if key in case)
