"""The options that every example takes."""

import argparse
from collections.abc import Callable
from pathlib import Path

import torch

from . import InputError


def make_parser(name: str, description: str, data_help: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog=f"python -m examples.{name}", description=description)
    parser.add_argument("--quick", action="store_true", help="a small run that takes under a minute")
    parser.add_argument("--data", type=existing_path, metavar="PATH", help=data_help)
    parser.add_argument("--out", type=Path, default=Path("out", name), help="directory for results (%(default)s)")
    parser.add_argument("--device", type=usable_device, default="cpu", help="cpu (default), cuda, cuda:1, ...")
    parser.add_argument("--seed", type=integer_from(0), default=0, help="seed of the networks and batches (0)")
    parser.add_argument("--steps", type=integer_from(1), help="training steps for each network")
    parser.add_argument("--resume", action="store_true", help="continue from the checkpoints in --out")
    return parser


def run(main: Callable[[argparse.Namespace], None], parser: argparse.ArgumentParser) -> None:
    options = parser.parse_args()
    try:
        options.out.mkdir(parents=True, exist_ok=True)
        main(options)
    except (InputError, OSError) as error:
        parser.exit(2, f"error: {error}\n")
    except KeyboardInterrupt:
        parser.exit(130, "Interrupted. Add --resume to continue.\n")


def existing_path(text: str) -> Path:
    if not Path(text).exists():
        raise argparse.ArgumentTypeError(f"{text} does not exist; omit --data to use the default data")
    return Path(text)


def usable_device(text: str) -> torch.device:
    try:
        return torch.zeros(1, device=text).device
    except (RuntimeError, AssertionError) as error:
        raise argparse.ArgumentTypeError(f"cannot use {text!r}; try cpu. {str(error).splitlines()[0]}") from None


def integer_from(least: int) -> Callable[[str], int]:
    def integer(text: str) -> int:
        if int(text) < least:
            raise argparse.ArgumentTypeError(f"must be at least {least}, not {text}")
        return int(text)

    return integer
