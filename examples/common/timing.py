"""Measure the layer's share of a training step."""

import time
from contextlib import ExitStack

import torch

import glinsat


class LayerClock(ExitStack):
    """While entered, adds up the seconds of a model's GLinSAT layers and `is_timed` modules, both ways."""

    def __init__(self, model: torch.nn.Module):
        super().__init__()
        self.seconds = 0.0
        for layer in model.modules():
            if isinstance(layer, glinsat.GLinSAT) or getattr(layer, "is_timed", False):
                self.enter_context(layer.register_forward_pre_hook(self.start))
                self.enter_context(layer.register_forward_hook(self.stop))
                self.enter_context(layer.register_full_backward_pre_hook(self.start))
                self.enter_context(layer.register_full_backward_hook(self.stop))

    def start(self, *_) -> None:
        self.seconds -= synchronized_time()

    def stop(self, *_) -> None:
        self.seconds += synchronized_time()


def synchronized_time() -> float:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()
