"""The version of what pickles hold."""

from typing import Any

FORMAT = 2  # 0.1.0 wrote none, which counts as 0


def with_format(state: dict[str, Any]) -> dict[str, Any]:
    return state | {"glinsat_format": FORMAT}


def get_format(state: dict[str, Any]) -> int:
    return state.get("glinsat_format", 0)


def without_format(state: dict[str, Any]) -> dict[str, Any]:
    """The rest of the state, if this release can read it."""
    if (version := get_format(state)) > FORMAT:
        raise ValueError(
            f"This pickle has glinsat's format {version}, and this release reads up to {FORMAT}. Upgrade glinsat"
        )
    return {name: value for name, value in state.items() if name != "glinsat_format"}
