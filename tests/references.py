"""References that share no code with the package. A case is a dict of the keywords of `Constraints`."""

import numpy as np
import scipy.linalg
import scipy.optimize
import scipy.sparse as sp
import scipy.special


def dense(matrix):
    return np.atleast_2d(matrix.toarray() if sp.issparse(matrix) else np.asarray(matrix, float))


def size(case):
    return next(dense(case[key]).shape[1] for key in ("A_eq", "A_le", "A_ge") if key in case)


def blocks(case):
    """`A_ub, b_ub, A_eq, b_eq, lower, upper`, all dense. If one `b` is per sample, both are."""
    n, batch = size(case), max(np.shape(case.get(key, 0))[:-1] for key in ("b_le", "b_ge", "b_eq"))

    def block(kind, sign):
        A = dense(case[f"A_{kind}"]) if f"A_{kind}" in case else np.zeros((0, n))
        return sign * A, sign * np.broadcast_to(np.asarray(case.get(f"b_{kind}", 0.0), float), (*batch, len(A)))

    (A_le, b_le), (A_ge, b_ge), (A_eq, b_eq) = block("le", 1), block("ge", -1), block("eq", 1)
    lower, upper = (np.broadcast_to(np.asarray(case[key], float), n) for key in ("lower", "upper"))
    return np.vstack([A_le, A_ge]), np.concatenate([b_le, b_ge], -1), A_eq, b_eq, lower, upper


def with_slacks(case):
    """`A t = b, 0 <= t <= width`, where `t` is `x - lower` and then the slacks."""
    A_ub, b_ub, A_eq, b_eq, lower, upper = blocks(case)
    room = b_ub - np.minimum(A_ub * lower, A_ub * upper).sum(1)
    A = np.block([[A_ub, np.eye(len(A_ub))], [A_eq, np.zeros((len(A_eq), len(A_ub)))]])
    return A, np.r_[b_ub - A_ub @ lower, b_eq - A_eq @ lower], np.r_[upper - lower, room], lower


def by_continuation(case, scores, theta, upstream=None):
    """The binary layer for one sample, by damped Newton steps on the dual as theta is raised from near zero.

    With `upstream`, also the gradient of `upstream . x`, by a least-squares projection.
    """
    A, b, width, lower = with_slacks(case)
    A = A * width
    peak = np.abs(A).max(1, initial=0) + 1e-300
    A, b = A / peak[:, None], b / peak
    full = theta * width * np.pad(np.asarray(scores, float), (0, len(width) - len(lower)))
    stages = int(np.log2(max(np.abs(full).max(), 1))) + 1
    z = full / 2.0**stages
    for stage in range(stages + 1):
        z = _newton(A, b, z, 1e-13 if stage == stages else 1e-7) * (1 if stage == stages else 2)
    p, q = scipy.special.expit(z), scipy.special.expit(-z)
    if np.abs(A @ p - b).max(initial=0) > 1e-10:
        raise RuntimeError("the reference did not converge")
    x = lower + (width * p)[: len(lower)]
    if upstream is None:
        return x
    root = np.sqrt(p * q)
    pushed = root * width * np.pad(np.asarray(upstream, float), (0, len(width) - len(lower)))
    basis = (A * root).T
    pushed -= basis @ np.linalg.lstsq(basis, pushed, rcond=1e-10)[0]
    return x, (theta * width * root * pushed)[: len(lower)]


def _svd(matrix):
    try:
        return np.linalg.svd(matrix, full_matrices=False)
    except np.linalg.LinAlgError:  # the quick driver sometimes does not converge
        return scipy.linalg.svd(matrix, full_matrices=False, lapack_driver="gesvd")


def _newton(A, b, z, tol):
    for _ in range(300):
        p, q = scipy.special.expit(z), scipy.special.expit(-z)
        residual = b - A @ p
        if np.abs(residual).max(initial=0) <= tol:
            break
        left, values, _ = _svd(A * np.sqrt(p * q))
        dy = left @ (left.T @ residual / (values**2 + 1e-24 + (1e-9 * np.linalg.norm(residual))))
        dz, length = A.T @ dy, 1.0
        while length > 1e-14 and dy @ (b - A @ scipy.special.expit(z + length * dz)) < -1e-3 * (dy @ residual):
            length /= 2  # it went well past the line's minimum
        z = z + length * dz
    return z


def by_primal_solver(case, scores, theta, regularizer="binary"):
    """The layer for one sample of a small, well-scaled case, by SLSQP on the primal problem."""
    A_ub, b_ub, A_eq, b_eq, lower, upper = blocks(case)
    room = b_ub - np.minimum(A_ub * lower, A_ub * upper).sum(1) if regularizer == "binary" else None

    def objective(x):
        if regularizer == "euclidean":
            return x @ x / 2 - theta * scores @ x, x - theta * scores
        t = np.maximum(x - lower, 1e-300)
        if regularizer == "shannon":
            return (t * (np.log(t) - 1)).sum() - theta * scores @ x, np.log(t) - theta * scores
        p = np.r_[t / (upper - lower), (b_ub - A_ub @ x) / room].clip(1e-15, 1 - 1e-15)
        logit = scipy.special.logit(p)
        slope = logit[: len(x)] / (upper - lower) - A_ub.T @ (logit[len(x) :] / room)
        return (p * np.log(p) + (1 - p) * np.log1p(-p)).sum() - theta * scores @ x, slope - theta * scores

    rows = [
        dict(type=kind, fun=lambda x, A=A, b=b: b - A @ x, jac=lambda x, A=A: -A)
        for kind, A, b in (("ineq", A_ub, b_ub), ("eq", A_eq, b_eq))
        if len(A)
    ]
    start = np.where(
        np.isfinite(upper - lower), (lower.clip(-9, 9) + upper.clip(-9, 9)) / 2, np.clip(1.0, lower, upper)
    )
    bounds, options = scipy.optimize.Bounds(lower, upper), dict(ftol=1e-15, maxiter=2000)
    return scipy.optimize.minimize(objective, start, jac=True, bounds=bounds, constraints=rows, options=options).x


def highs_vertex(case, scores):
    """HiGHS's result for maximising `scores . x`."""
    A_ub, b_ub, A_eq, b_eq, lower, upper = blocks(case)
    return scipy.optimize.linprog(-np.asarray(scores, float), A_ub, b_ub, A_eq, b_eq, np.c_[lower, upper])


def violation(case, x):
    """The largest row violation of a batch, relative to the row's largest term and right-hand side.

    It leaves out what float64 loses in `x - lower`.
    """
    A_ub, b_ub, A_eq, b_eq, lower, _ = blocks(case)
    x = np.atleast_2d(np.asarray(x, float))
    worst = 0.0
    for A, b, excess in ((A_ub, b_ub, np.positive), (A_eq, b_eq, np.abs)):
        size = np.abs(A * x[:, None]).max(-1) + np.abs(b)
        floor = 1e-3 * np.abs(A).max(1, initial=0) * np.abs(x).max(1, keepdims=True).clip(1e-6)
        rounding = 4e-15 * np.abs(A).max(1, initial=0) * np.abs(lower[np.isfinite(lower)]).max(initial=0)
        worst = max(worst, ((excess(x @ A.T - b) - rounding) / np.maximum(size, floor + 1e-300)).max(initial=0))
    return worst
