"""One training loop: seeded, resumable, data-parallel under torchrun, and selected on validation data."""

import copy
import os
import time
from argparse import Namespace
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import distributed, nn
from tqdm import tqdm

from . import InputError
from .timing import LayerClock

VALIDATIONS = 20
WARMUP_SHARE = 0.05


def train(
    model: nn.Module,
    batch_loss: Callable[[nn.Module], torch.Tensor],
    held_out_loss: Callable[[nn.Module, str], torch.Tensor],
    *,
    name: str,
    steps: int,
    learning_rate: float,
    seed: int,
    options: Namespace,
) -> dict:
    """Leave `model` at its best validation loss, in eval mode, and return the run's figures.

    `batch_loss` draws its batch with torch's global generator, which is seeded by step and rank,
    so a resumed run repeats an uninterrupted one. `held_out_loss` takes "validation" or "test";
    the test loss is only reported, once before training and once after.
    """

    @torch.no_grad()
    def evaluate(split: str) -> float:
        return held_out_loss(model.eval(), split).item()

    loss_before = evaluate("test")
    steps = options.steps or steps
    rank = distributed.get_rank() if distributed.is_initialized() else 0
    optimizer = torch.optim.AdamW(model.parameters(), learning_rate, fused=True)
    path = options.out / f"{name}.pt"
    settings = {key: str(value) for key, value in vars(options).items() if key not in ("out", "device", "resume")}
    state = dict(settings=settings, step=0, best_loss=float("inf"), seconds=0.0, layer_seconds=0.0)
    if options.resume and path.exists():
        state = torch.load(path, map_location="cpu")
        if changed := [f"--{key}" for key in settings if settings[key] != state["settings"].get(key)]:
            raise InputError(f"{path} was saved with another {', '.join(changed)}; drop --resume or change --out")
        model.load_state_dict(state["model"])
        optimizer.load_state_dict(state["optimizer"])

    replica = nn.parallel.DistributedDataParallel(model) if distributed.is_initialized() else model
    first_step = state["step"]
    progress = tqdm(range(first_step, steps), name, total=steps, initial=first_step, disable=rank > 0)
    for step in progress:
        torch.manual_seed(int(np.random.SeedSequence([seed, step, rank]).generate_state(1)[0]))
        optimizer.param_groups[0]["lr"] = learning_rate * min((step + 1) / (WARMUP_SHARE * steps), 1 - step / steps)
        started = time.perf_counter()
        with LayerClock(model) as clock:
            optimizer.zero_grad()
            batch_loss(replica.train()).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
        if step > first_step:  # the first step may compile the layer's kernels
            state["seconds"] += time.perf_counter() - started
            state["layer_seconds"] += clock.seconds

        if (steps - 1 - step) % max(steps // VALIDATIONS, 1) == 0:
            loss = evaluate("validation")
            progress.set_postfix(validation_loss=f"{loss:.4f}")
            if loss < state["best_loss"]:
                state.update(best_loss=loss, best_step=step + 1, best_model=copy.deepcopy(model.state_dict()))
            state.update(step=step + 1, model=model.state_dict(), optimizer=optimizer.state_dict())
            if rank == 0:
                torch.save(state, unfinished := path.with_suffix(".tmp"))
                unfinished.replace(path)

    model.load_state_dict(state["best_model"])
    return dict(
        loss_before=loss_before,
        loss_after=evaluate("test"),
        seed=seed,
        steps=steps,
        best_step=state["best_step"],
        validation_loss=state["best_loss"],
        seconds=state["seconds"],
        layer_share=state["layer_seconds"] / state["seconds"] if state["seconds"] else 0.0,
    )


@contextmanager
def process_group(options: Namespace) -> Iterator[int]:
    """Under torchrun, join the other processes and move `options.device` to this one's GPU. Yields the rank."""
    if not distributed.is_torchelastic_launched():
        yield 0
        return
    if options.device.type == "cuda":
        options.device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(options.device)
    distributed.init_process_group(distributed.get_default_backend_for_device(options.device))
    try:
        yield distributed.get_rank()
    finally:
        distributed.destroy_process_group()
