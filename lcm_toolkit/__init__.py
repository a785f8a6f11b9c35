"""Distil Stable Diffusion into 1-4 step models, and run them fast."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from lcm_toolkit.errors import ToolkitError

if TYPE_CHECKING:
    from lcm_toolkit.evaluation.evaluate import evaluate
    from lcm_toolkit.inference.loading import load
    from lcm_toolkit.inference.optimize import optimize
    from lcm_toolkit.training.run import train

__all__ = ["ToolkitError", "evaluate", "load", "optimize", "train"]

# Imported on first use, because torch takes seconds.
_VERBS = {
    "evaluate": "lcm_toolkit.evaluation.evaluate",
    "load": "lcm_toolkit.inference.loading",
    "optimize": "lcm_toolkit.inference.optimize",
    "train": "lcm_toolkit.training.run",
}


def __getattr__(name: str) -> Any:
    if name not in _VERBS:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_VERBS[name]), name)
