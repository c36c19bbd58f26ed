"""Each example's --quick run. They share this process and its imports; `test_example_distributed.py` starts one."""

import json
import runpy
import sys

import pytest


@pytest.fixture
def quick_run(tmp_path, monkeypatch, capsys):
    def run(name: str, *options: str) -> dict:
        monkeypatch.setenv("HF_HUB_OFFLINE", "1")
        monkeypatch.setattr(sys, "argv", [name, "--quick", "--out", str(tmp_path), *options])
        runpy.run_module(f"examples.{name}", run_name="__main__")
        output = capsys.readouterr()
        metrics = json.loads((tmp_path / "metrics.json").read_text())
        assert metrics["loss_after"] < metrics["loss_before"]
        assert metrics["max_violation"] <= 1e-4
        assert 0 < metrics["layer_share"] < 1
        assert [picture.read_bytes()[:4] for picture in tmp_path.glob("*.png")] == [b"\x89PNG"]
        assert "100%|" in output.err
        for line in ("held-out loss:", "worst violation:", f"engine: {metrics['engine']}"):
            assert line in output.out
        return metrics

    return run


def test_tsp(quick_run):
    variants = quick_run("tsp")["variants"]
    assert set(variants) == {"start_end", "priority"}
    for variant in variants.values():
        beam, nearest = variant["methods"]["beam_search"], variant["methods"]["nearest_neighbour"]
        assert beam["feasible_share"] == nearest["feasible_share"] == 1
        assert beam["mean_length"] < nearest["mean_length"]
        assert beam["optimality_gap"] >= 0


def test_matching(quick_run):
    methods = quick_run("matching", "--steps=30")["methods"]
    assert methods["glinsat"]["f1"] > 0.5
    assert methods["no_layer"]["max_violation"] > 0.1


def test_portfolio(quick_run):
    metrics = quick_run("portfolio", "--steps=60")
    assert metrics["methods"]["glinsat"]["feasible_share"] == metrics["methods"]["mean_variance"]["feasible_share"] == 1
    assert metrics["methods"]["equal_weights"]["max_violation"] == pytest.approx(0.4)
    train, validation, test = metrics["periods"].values()
    assert train[1] < validation[0] < validation[1] < test[0]


def test_unit_commitment(quick_run):
    assert quick_run("unit_commitment")["methods"]["theta_1000"]["feasible_share"] == 1


def test_dc3(quick_run):
    metrics = quick_run("dc3")
    assert metrics["max_violation"] <= 1e-5 and set(metrics["problems"]) == {"convex", "non_convex"}
    assert all(0 < problem["optimality_gap"] < 0.05 for problem in metrics["problems"].values())


def test_power_flow(quick_run):
    methods = quick_run("power_flow")["methods"]
    assert -1e-6 < methods["glinsat"]["cost_gap"] < 0.005 < methods["untrained"]["cost_gap"]
    assert methods["glinsat"]["imbalance_mw"] < 1e-3


def test_allocation(quick_run):
    methods = quick_run("allocation", "--steps=40")["methods"]
    assert methods["glinsat"]["training_violation"] <= 1e-5 and methods["glinsat"]["infeasible_fraction"] == 0
    assert methods["penalty"]["training_violation"] > 0.1
