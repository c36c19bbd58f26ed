"""Data-parallel training with two processes on loopback."""

import json
import socket
import subprocess
import sys
from datetime import timedelta
from pathlib import Path

import pytest
import torch
from torch import distributed

from examples.tsp.maps import uniform_maps
from examples.tsp.model import TourNetwork, expected_length
from tests.scripts import get_context

DEADLINES = [3, 9]  # one for each rank: the same shapes, but different rows in A_eq


def network(rank: int) -> TourNetwork:
    torch.manual_seed(0)
    return TourNetwork(DEADLINES[rank], width=16, depth=1)


def gradient(model: torch.nn.Module, rank: int) -> torch.Tensor:
    cities = uniform_maps(8, seed=rank)
    expected_length(cities, model(cities)).mean().backward()
    return torch.cat([parameter.grad.flatten() for parameter in model.parameters()])


def save_gradient(rank: int, directory) -> None:
    store = (directory / "store").as_uri()
    distributed.init_process_group("gloo", store, timedelta(seconds=300), world_size=len(DEADLINES), rank=rank)
    torch.save(gradient(torch.nn.parallel.DistributedDataParallel(network(rank)), rank), directory / f"{rank}.pt")
    distributed.destroy_process_group()


@pytest.fixture(autouse=True)
def on_loopback(monkeypatch):
    loopback = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", loopback)


def test_ranks_with_their_own_constraints_get_the_gradients_of_one_process(tmp_path):
    first, second = (gradient(network(rank), rank) for rank in range(2))
    with_first_ranks_data = gradient(network(0), rank=1)
    assert (second - with_first_ranks_data).abs().max() > 1e-2, "the ranks' data must matter"

    torch.multiprocessing.start_processes(
        save_gradient, (tmp_path,), nprocs=2, start_method=get_context().get_start_method()
    )
    for rank in range(2):
        torch.testing.assert_close(torch.load(tmp_path / f"{rank}.pt"), (first + second) / 2)


def test_tsp_runs_under_torchrun(tmp_path):
    rendezvous = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", *rendezvous]
    example = ["-m", "examples.tsp", "--quick", "--steps=10", f"--out={tmp_path}"]
    process = subprocess.run(torchrun + example, cwd=Path(__file__).parents[2], capture_output=True, encoding="utf-8")
    assert process.returncode == 0, process.stderr
    assert process.stdout.count("worst violation") == 1
    metrics = json.loads((tmp_path / "metrics.json").read_text())
    assert metrics["loss_after"] < metrics["loss_before"]
