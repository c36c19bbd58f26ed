"""Imports an optional dependency."""

import importlib
from typing import Any


def import_extra(module: str, feature: str, extra: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ImportError(
            f"{feature} needs {module}: run `pip install {module}`, or install the extra glinsat[{extra}]"
        ) from error
