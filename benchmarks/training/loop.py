"""One training run: a small network, a model's layer, and Adam, as `theta` anneals."""

import collections
from typing import NamedTuple

import numpy as np
import torch

import glinsat
from benchmarks.training import reference
from benchmarks.training.models import MODELS

REGULARIZERS = "binary", "shannon", "euclidean"
PRECISIONS = "float32", "float64", "bfloat16"
FAULTS = "wrong value", "wrong gradient", "backward raised", "not finite"
FINAL_THETA = 1000.0
FEATURE_COUNT = 8


class Run(NamedTuple):
    model: str
    regularizer: str
    precision: str  # "bfloat16" is autocast
    seed: int
    step_count: int
    batch_size: int
    is_zero_initialized: bool = False  # the last layer is, so the first scores are all 0


def list_failures(counts):
    """The faults, and the statuses other than `SOLVED`."""
    statuses = [status.name for status in glinsat.Status if status]
    names = *FAULTS, *statuses, *(f"reference {name}" for name in statuses)
    return {name: counts[name] for name in names if counts[name]}


def train(run, **options):
    """Counts of the outcomes over all steps. Even steps check the gradient by the scores, and odd ones by the data."""
    torch.manual_seed(run.seed)
    model, counts = MODELS[run.model](np.random.default_rng(run.seed)), collections.Counter()
    dtype, count = torch.float64 if run.precision == "float64" else torch.float32, model.constraints.n
    metric = torch.tensor(model.metric) if run.regularizer == "euclidean" and model.metric is not None else None
    model = model._replace(metric=metric)
    layer = glinsat.GLinSAT(model.constraints, regularizer=run.regularizer, metric=metric, **options)
    network = torch.nn.Sequential(
        torch.nn.Linear(FEATURE_COUNT, 32), torch.nn.ReLU(), torch.nn.Linear(32, count + model.logit_count)
    ).to(dtype)
    for parameter in network[-1].parameters() if run.is_zero_initialized else ():
        torch.nn.init.zeros_(parameter)
    optimizer, reward_map = torch.optim.Adam(network.parameters(), 1e-2), torch.randn(FEATURE_COUNT, count, dtype=dtype)
    state = torch.tensor(model.initial_state, dtype=dtype).expand(run.batch_size, -1)
    x_scale = 0.0  # the first step with nonzero scores sets the unit of the loss
    for step, theta in enumerate(np.geomspace(1, FINAL_THETA, run.step_count).tolist()):
        features = torch.randn(run.batch_size, FEATURE_COUNT, dtype=dtype)
        state = state.detach().requires_grad_(step % 2 == 1)
        with torch.autocast("cpu", torch.bfloat16, enabled=run.precision == "bfloat16"):
            outputs, logits = (3 * network(features)).split([count, model.logit_count], 1)
            data = model.compute_data(logits, state)
            inputs = {"scores": model.score_scale * outputs} | data
            solution = layer.solve(inputs["scores"], theta=theta, **model.to_fields(data))
        counts.update(glinsat.Status(status).name for status in solution.status.tolist())
        x = solution.x
        if not x_scale and (step or not run.is_zero_initialized):
            x_scale = float(x.detach().abs().mean())
        relative = x / (x_scale or 1.0)
        loss = (relative.square() / 2 - relative * (features @ reward_map)).mean()
        learned = {name: value for name, value in inputs.items() if value.requires_grad}
        for value in (x, *learned.values()):
            value.retain_grad()
        optimizer.zero_grad()
        try:
            loss.backward()
        except glinsat.SolveError as error:
            counts["backward raised"] += len(error.samples)
        else:
            gradients = {name: value.grad for name, value in learned.items()}
            counts["not finite"] += sum(int((~gradient.isfinite()).sum()) for gradient in gradients.values())
            with torch.no_grad():
                if step % 2 and data:
                    directions = draw_data_directions(model, logits, state)
                else:
                    directions = {"scores": draw_score_direction(layer, metric, model.to_fields(data), x, theta)}
                counts += reference.check_step(model, layer, theta, inputs, directions, x, x.grad, gradients)
            optimizer.step()
        state = torch.where(solution.ok[:, None], model.advance(state, x), state)
    return counts


def draw_data_directions(model, logits, state):
    """The change in the data for a random change in the logits and a relative one in the state. It stays feasible."""
    logits, state = logits.detach().double(), state.detach().double()
    tangents = torch.randn_like(logits), state * torch.randn_like(state)
    names = list(model.compute_data(logits, state))
    changes = torch.autograd.functional.jvp(
        lambda *given: (*model.compute_data(*given).values(),), (logits, state), tangents
    )
    return dict(zip(names, changes[1]))


def draw_score_direction(layer, metric, fields, x, theta):
    """A random change in the scores that moves each free variable by about its scale."""
    x, regularizer = x.detach().double(), layer.options.regularizer
    direction = torch.randn_like(x) / theta
    if regularizer == "binary":
        return direction / reference.compute_width(layer, fields, x).clamp_min(1.0)
    if regularizer == "shannon":
        return direction
    direction = direction * reference.compute_variable_scale(layer, fields, x)
    return direction if metric is None else direction @ metric
