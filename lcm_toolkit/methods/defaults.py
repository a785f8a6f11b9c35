"""How a method states its defaults, and those that all methods start from.

The large values are the published settings for Stable Diffusion. Change them only on evidence
from real Stable Diffusion weights: what suits a small teacher would wreck those runs.
"""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, NamedTuple


class BySize(NamedTuple):
    small: Any
    medium: Any
    large: Any


@dataclass(frozen=True)
class Defaults:
    """Layers of settings. Each holds for one kind of run, and a later one overrides an earlier."""

    layers: tuple[tuple[str, dict[str, Any]], ...] = ()

    def updated(self, **layers: dict[str, Any]) -> Defaults:
        """The kinds are `always`, `distilled`, and one of `lora`, `full` and `scratch`.

        `latent` and `one_branch` (it has no classifier-free guidance) are facts of the
        model, and so override all those.
        """
        return Defaults((*self.layers, *layers.items()))

    def values(self, size: str, kinds: Collection[str]) -> dict[str, Any]:
        layers = sorted(self.layers, key=lambda layer: layer[0] in ("latent", "one_branch"))
        rows = {**rows for kind, rows in layers if kind == "always" or kind in kinds}
        return {k: getattr(x, size) if isinstance(x, BySize) else x for k, x in rows.items()}


COMMON = Defaults().updated(
    always={
        "max_steps": 1000,
        "batch_size": BySize(16, 8, 12),
        "learning_rate_decay": BySize("linear", "linear", "constant"),
        "warmup_steps": BySize(10, 10, 0),
        "optimizer": "adamw",
        "draw_steps": BySize(10, 10, 12),
        "guidance": BySize([3.0], [3.0], [8.5]),
        "guidance_boost": 1.0,
        "ema_decay": 0.0,
        "lora_rank": BySize(16, 32, 64),
    },
    lora={"learning_rate": BySize(4e-3, 3e-4, 1e-4)},
    full={"learning_rate": BySize(3e-4, 4e-5, 1e-6), "guidance_boost": BySize(30.0, 30.0, 1.0)},
)
