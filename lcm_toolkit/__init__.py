"""Distil Stable Diffusion into 1-4 step models, and run them fast."""

from lcm_toolkit.errors import ToolkitError
lazy from lcm_toolkit.evaluation.evaluate import evaluate
lazy from lcm_toolkit.inference.loading import load
lazy from lcm_toolkit.inference.optimize import optimize
lazy from lcm_toolkit.inference.stream import stream
lazy from lcm_toolkit.training.run import train

__all__ = ["ToolkitError", "evaluate", "load", "optimize", "stream", "train"]
__version__ = "0.2.0"
