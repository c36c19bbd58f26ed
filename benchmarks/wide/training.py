"""Trains one network on DC3's non-convex problems, through the layer and through Pinet, on one thread each.

Both start from the same weights and see the same batches. Compiling is not timed.
"""

import time

import numpy as np
import torch

from benchmarks import families
from benchmarks.harness.cells import Row
from benchmarks.harness.timing import violation_of
from benchmarks.harness.worker import COMPILE_TIMEOUT, JobFailed, Worker
from benchmarks.wide.solvers import PINET_BACKWARD_ITERATIONS, pinet_projection
from examples.dc3.data import generate, split
from examples.dc3.model import Solver, objective

STEPS, BATCH, LEARNING_RATE = 1000, 128, 3e-3
PINET_SETTINGS = dict(sigma=0.1, n_iter=50, n_iter_bwd=PINET_BACKWARD_ITERATIONS)


def _glinsat(model, data):
    optimizer = torch.optim.Adam(model.parameters(), fused=True)

    def step(inputs, rate):
        optimizer.param_groups[0]["lr"] = rate
        optimizer.zero_grad()
        objective(model(torch.from_numpy(inputs)), data, convex=False).mean().backward()
        optimizer.step()

    return step, lambda inputs: model(torch.from_numpy(inputs)).detach()


def _pinet(model, data):
    import jax
    import optax

    A, low, high = families.two_sided(families.of_sample(families.dc3(), 0), dense=True)
    projector, instance = pinet_projection(A, low[None], high[None])
    optimizer = optax.scale_by_adam()
    weights = [[jax.numpy.array(p.detach().numpy()) for p in layer.parameters()] for layer in model.network[::2]]
    state = [weights, optimizer.init(weights)]

    def forward(weights, inputs):
        hidden = inputs
        for depth, (matrix, bias) in enumerate(weights):
            hidden = (jax.nn.relu(hidden) if depth else hidden) @ matrix.T + bias
        return projector.call(y_raw=instance(hidden, inputs), **PINET_SETTINGS)[0].x[..., 0]

    def loss(weights, inputs):
        y = forward(weights, inputs)
        return (y**2 @ data.q / 2 + jax.numpy.sin(y) @ data.p).mean()

    @jax.jit
    def updated(weights, moments, inputs, rate):
        moves, moments = optimizer.update(jax.grad(loss)(weights, inputs), moments)
        return jax.tree.map(lambda weight, move: weight - rate * move, weights, moves), moments

    def step(inputs, rate):
        state[:] = jax.block_until_ready(updated(*state, inputs, rate))

    return step, lambda inputs: torch.from_dlpack(forward(state[0], inputs))


def _train(build, steps):
    """A worker's job. Returns the seconds, and the test problems' mean objective and worst violation."""
    yield COMPILE_TIMEOUT
    data, rng = generate(), np.random.default_rng(0)
    inputs = split(data.inputs.astype(np.float32))
    torch.manual_seed(0)
    step, predict = build(Solver(data), data)
    step(inputs["train"][:BATCH], 0.0)
    start = time.perf_counter()
    for done in range(steps):
        step(rng.choice(inputs["train"], BATCH), LEARNING_RATE * (1 - done / steps))
    seconds, y = time.perf_counter() - start, predict(inputs["test"]).double()
    violation = violation_of(families.dc3() | dict(b_eq=inputs["test"]), y)
    return seconds, objective(y, data, convex=False).mean().item(), violation


def training_rows(quick):
    steps, ours = 5 if quick else STEPS, None
    with Worker(threads=1) as worker:
        for name, build in dict(glinsat=_glinsat, Pinet=_pinet).items():
            row = Row("training", f"DC3, non-convex, {steps} steps of {BATCH}", name, threads=1, ours=build is _glinsat)
            try:
                row.seconds, value, row.violation = worker.run(_train, build, steps)
                row.ratio, row.note = ours and row.seconds / ours, f"test objective {value:.4f}"
            except JobFailed as failure:
                row.failure = str(failure)
            ours = row.seconds
            yield row
