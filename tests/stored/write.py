"""Writes what a user may store, with the installed release: `python tests/stored/write.py OUTPUT_DIRECTORY`.

Stored files are never written again. `0.1.0` has format 0, and only the models of `build_basic_models`. `format-1` is
from commit 6ef5641. `outputs.pt` holds the scores, and what each object returned for them.
"""

import sys
from pathlib import Path

import cvxpy as cp
import torch
from torch.nn import Parameter

import glinsat
from glinsat import Constraints, GLinSAT, sets


def build_basic_models():
    rows = Constraints(A_le=[[1, 0, 2, 0, 0, 1]], b_le=1.5, A_ge=[0, 1, 0, 1, 0, 0], b_ge=0.2, lower=0, upper=0.9)
    budget = sets.knapsack([0.1, 0.2, 0.3, 0.4, 0.5, 0.6], Parameter(torch.tensor(0.9)))
    cap = Constraints(A_eq=[1, 0, 0, 0, 0, -1], b_eq=0.1, lower=0, upper=Parameter(torch.full((6,), 0.8)))
    marginals = Parameter(torch.tensor([0.25, 0.75])), Parameter(torch.tensor([0.5, 0.25, 0.25]))
    listed = sets.knapsack([1, 1, 1, 0, 0, 0], [Parameter(torch.tensor(1.5))])
    layers = dict(
        plain=GLinSAT(sets.assignment(2, 3), 3.0, tol=1e-7, max_iter=300, normalize_scores=True),
        default_theta=GLinSAT(sets.simplex(6) & rows, regularizer="euclidean"),
        parameter=GLinSAT(sets.top_k(6, Parameter(torch.tensor(2.5))), Parameter(torch.tensor(2.0))),
        intersection=GLinSAT(sets.top_k(6, Parameter(torch.tensor(2.0))) & budget & rows & cap, 2.0),
        transport=GLinSAT(sets.transport(*marginals), 2.0, regularizer="shannon"),
        listed=GLinSAT(listed & budget, 2.0),
    )
    return {name: torch.nn.Sequential(torch.nn.Tanh(), layer) for name, layer in layers.items()}


def build_owner_model(build_layer, **buffers):
    """A model whose layer is built on the model's own buffers."""
    model = torch.nn.Sequential()
    for name, buffer in buffers.items():
        model.register_buffer(name, buffer)
    return model.append(build_layer(model))


def build_extended_models():
    """One model for each kind of source that format 1 added."""
    weights, cap = cp.Variable(6, nonneg=True), cp.Parameter(name="cap", value=0.4)
    budget = cp.norm1(weights - 0.2) <= 0.5
    imported = Constraints.from_cvxpy(weights, [cp.sum(weights) == 1, weights <= cap, budget], soft={budget: 2.0})
    soft = Constraints(A_le=torch.eye(6)[:2], b_le=0.05, soft_le=Parameter(torch.tensor(0.05)), lower=0, upper=1)
    lifted = sets.l1_ball(6, 0.9) & soft & sets.transport(Parameter(torch.tensor([0.2, 0.4])), [0.2, 0.2, 0.2])
    layers = dict(
        cvxpy=GLinSAT(imported, regularizer="euclidean", weights=[1, 2, 3, 1, 2, 3]),
        metric=GLinSAT(lifted, regularizer="euclidean", metric=Parameter(torch.eye(6) + 0.1)),
        tensor_theta=GLinSAT(sets.monotone(6, 0, 1), torch.tensor([1.5, 4.0])),
    )
    box = dict(lower=0, upper=1)
    return {name: torch.nn.Sequential(layer) for name, layer in layers.items()} | dict(
        buffer=build_owner_model(lambda model: GLinSAT(sets.top_k(6, model.k)), k=torch.tensor(2.0)),
        buffer_view=build_owner_model(lambda model: GLinSAT(sets.top_k(6, model.k[1])), k=torch.tensor([1.0, 2.0])),
        buffer_theta=build_owner_model(lambda model: GLinSAT(sets.simplex(6), model.k), k=torch.tensor(2.0)),
        buffer_bound=build_owner_model(
            lambda model: GLinSAT(sets.assignment(2, 3) & Constraints(lower=0, upper=model.k, shape=(2, 3))),
            k=torch.full((2, 3), 0.5),
        ),
        sparse_buffer=build_owner_model(
            lambda model: GLinSAT(Constraints(A_eq=model.k, b_eq=0.5, **box)), k=torch.eye(6)[:2].to_sparse()
        ),
    )


def build_models():
    return build_basic_models() | build_extended_models()


def build_format_1_layers():
    """Layers whose arguments had another meaning in format 1, so that only commit 6ef5641 builds them as stored."""
    per_sample = Constraints(lower=0, upper=Parameter(torch.tensor([[0.5], [2.0]])), shape=(2, 3))
    return dict(
        triton=GLinSAT(sets.top_k(6, 2), 3.0, engine="triton"),
        per_sample_bound=GLinSAT(per_sample, regularizer="euclidean"),
    )


class Solver(torch.nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, scores):
        return self.layer(scores), self.layer.solve(scores)


def write(output_directory):
    scores = torch.linspace(-1, 2, 12, dtype=torch.float64).sin().view(2, 6)
    stored = build_models()
    outputs = {name: model(scores).detach() for name, model in stored.items()}
    torch.save(stored, output_directory / "models.pt")
    torch.save({name: model.state_dict() for name, model in stored.items()}, output_directory / "state_dicts.pt")
    layer = stored["intersection"][1]
    with torch.no_grad():
        solution = layer.solve(scores)
    torch.save((layer.constraints, solution), output_directory / "set_and_solution.pt")
    program = torch.export.export(Solver(layer), (scores,))
    for node in program.graph.nodes:  # they hold the writer's paths
        node.meta.pop("stack_trace", None)
    torch.export.save(program, output_directory / "exported.pt2")
    outputs |= dict(scores=scores, x=glinsat.project(scores, layer.constraints, 2.0).detach(), dual_eq=solution.dual_eq)
    layers = build_format_1_layers()
    torch.save(layers["triton"], output_directory / "triton_layer.pt")
    torch.save(layers["per_sample_bound"], output_directory / "per_sample_bound_layer.pt")
    outputs["triton"] = glinsat.project(scores, layers["triton"].constraints, 3.0)
    outputs["per_sample_bound"] = layers["per_sample_bound"](scores).detach()
    torch.save(outputs, output_directory / "outputs.pt")


if __name__ == "__main__":
    write(Path(sys.argv[1]))
