"""The methods by name. Each is one file, with its settings, its defaults and its loss.

Those files import torch lazily, so that `--help` and a mistyped flag answer at once.
"""

from pathlib import Path
from typing import Any

from lcm_toolkit.config import read_config
from lcm_toolkit.errors import ToolkitError
from lcm_toolkit.methods import (
    add,
    auto,
    consistency,
    dmd2,
    esc,
    flow,
    imm,
    lcm,
    meanflow,
    scm,
    shortcut,
)
from lcm_toolkit.methods.base import Method
from lcm_toolkit.settings import TrainSettings, recorded_settings

METHODS: dict[str, type[Method]] = {}


def register[M: type[Method]](method: M) -> M:
    """A class decorator that adds a method, and gives it settings that know its name."""
    named = {"method": method.name, "__module__": method.__module__}
    method.Settings = type(method.Settings.__name__, (method.Settings,), named)
    METHODS[method.name] = method
    return method


for built_in in (
    *(lcm.LcmLora, lcm.Lcm, add.Add, dmd2.Dmd2, auto.Auto),
    *(consistency.Cd, consistency.Ct, consistency.Ict, scm.Scm, shortcut.Shortcut, imm.Imm),
    *(meanflow.MeanFlow, esc.Esc, flow.Flow),
):
    register(built_in)


def training_settings(method: str, config: str | Path | None = None, **given: Any) -> TrainSettings:
    """Validate a method's settings; `given` overrides the YAML file `config`."""
    if method not in METHODS:
        raise ToolkitError(f"There is no method {method}; choose from {', '.join(METHODS)}.")
    stored = read_config(config) if config else {}
    if (stored_method := stored.pop("method", method)) != method:
        raise ToolkitError(f"{config} is for the method {stored_method}, not {method}.")
    given = {name: value for name, value in given.items() if value is not None}
    if config and given.keys() & {"max_steps", "max_minutes"}:
        # A run's own config says how many samples its limits came to. New limits need new ones.
        file = Path(config).expanduser()
        if (
            file.name == "config.yaml"
            and recorded_settings(file.parent).get("max_samples", 0) is None
        ):
            stored.pop("max_samples", None)
    if "max_minutes" in given:
        stored.pop("max_steps", None)
    alpha, rank = (str(stored.get(name)).removesuffix(".0") for name in ("lora_alpha", "lora_rank"))
    if "lora_rank" in given and alpha == rank:
        stored.pop("lora_alpha", None)
    values = stored | given
    if values.get("dry_run"):
        values.setdefault("output", "student")
    settings = METHODS[method].Settings.parse(values)
    METHODS[method].check_settings(settings)
    return settings
