"""The shared training loop and command line."""

from argparse import Namespace

import pytest
import torch

from examples.common import InputError
from examples.common.cli import make_parser
from examples.common.training import train


def fit(out, *, resume=False, seed=0, interrupt_at=None, validation_target=1.0, test_target=1.0):
    """Pull one weight from 0 towards 1 under noise; returns the weight, the results and the steps taken."""
    model = torch.nn.Linear(1, 1, bias=False)
    torch.nn.init.zeros_(model.weight)
    taken = []

    def batch_loss(model):
        if len(taken) == interrupt_at:
            raise KeyboardInterrupt
        taken.append(1)
        return (model.weight - 1 - 0.1 * torch.randn(())).square().sum()

    def held_out_loss(model, split):
        return (model.weight - dict(validation=validation_target, test=test_target)[split]).square().sum()

    out.mkdir(exist_ok=True)
    options = Namespace(out=out, steps=None, resume=resume, seed=seed)
    results = train(
        model, batch_loss, held_out_loss, name="toy", steps=40, learning_rate=0.05, seed=seed, options=options
    )
    return model.weight.item(), results, len(taken)


def test_a_resumed_run_repeats_an_uninterrupted_one(tmp_path):
    weight, results, _ = fit(tmp_path / "whole")
    with pytest.raises(KeyboardInterrupt):
        fit(tmp_path / "split", interrupt_at=15)
    resumed_weight, resumed_results, steps_taken = fit(tmp_path / "split", resume=True)
    assert steps_taken == 26
    assert resumed_weight == weight
    assert resumed_results["loss_before"] == results["loss_before"]


def test_resuming_with_other_options_is_refused(tmp_path):
    fit(tmp_path)
    with pytest.raises(InputError, match="another --seed"):
        fit(tmp_path, resume=True, seed=1)


def test_only_validation_data_picks_the_checkpoint(tmp_path):
    weights = {fit(tmp_path, validation_target=0.3, test_target=target)[0] for target in (0.0, 1.0)}
    assert list(weights) == [pytest.approx(0.3, abs=0.05)]


@pytest.mark.parametrize("option", ["--device=abacus", "--steps=0", "--seed=-1", "--data=no/such/file"])
def test_bad_options_are_named(option, capsys):
    with pytest.raises(SystemExit):
        make_parser("toy", "", "").parse_args([option])
    assert f"argument {option.split('=')[0]}:" in capsys.readouterr().err
