"""Sampling and decoding on torch's lazy device, which stands in for a card, and for one without float64."""

import torch

import glinsat
from glinsat.distributions import PolytopeNormal
from tests.pytorch.test_devices import assert_same_on, device, working_views  # noqa: F401

ROUTING = glinsat.sets.routing(3, 2, 1, 2)


def test_the_density_follows_loc_to_its_device(device):  # noqa: F811
    def compute_log_probs(loc, scale):
        policy = PolytopeNormal(glinsat.GLinSAT(ROUTING, 1.0), loc, scale)
        x = policy.rsample()
        assert policy.log_prob(x).device == x.device == loc.device and policy.support.check(x).cpu().all()
        return policy.log_prob(torch.full((6,), 0.5).to(loc.device)), policy.log_prob_from_scores(loc + scale)

    assert_same_on(device, compute_log_probs, torch.randn(2, 6).tolist(), (0.5 + torch.rand(2, 6)).tolist())


def test_vertices_follow_the_point_to_its_device(device):  # noqa: F811
    def draw_vertices(x):
        return glinsat.sample_vertex(x, ROUTING, (4,), torch.Generator().manual_seed(0)), glinsat.decode(x, ROUTING)

    x = glinsat.project(torch.randn(2, 6), ROUTING, 1.0)
    assert_same_on(device, draw_vertices, x.tolist())
