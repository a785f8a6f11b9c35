"""The one table of defaults, by model size and by what is trained.

The large rows are the published settings for Stable Diffusion. Change them only on evidence
from real Stable Diffusion weights: what suits a small teacher would wreck those runs.
"""

from typing import Any, Literal, TypeVar

from lcm_toolkit.errors import ToolkitError
from lcm_toolkit.methods.settings import MethodSettings
from lcm_toolkit.models.families import Family

Size = Literal["small", "medium", "large"]
SettingsT = TypeVar("SettingsT", bound=MethodSettings)

# fmt: off
COLUMNS: tuple[Size, ...] = ("small", "medium", "large")
TABLE: dict[str, dict[str, tuple[Any, Any, Any]]] = {
    "all": {
        "max_steps":           (1000,     1000,     1000),
        "batch_size":          (16,       8,        12),
        "learning_rate_decay": ("linear", "linear", "constant"),
        "warmup_steps":        (10,       10,       0),
        "skip_steps":          (200,      100,      20),
        "draw_steps":          (10,       10,       12),
    },
    "lora": {
        "learning_rate":       (4e-3,     3e-4,     1e-4),
        "lora_rank":           (16,       32,       64),
        "guidance":            ([3.0],    [3.0],    [8.5]),
        "ema_decay":           (0.0,      0.0,      0.0),
        "guidance_boost":      (1.0,      1.0,      1.0),
    },
    "full": {
        "learning_rate":       (3e-4,     4e-5,     1e-6),
        "lora_rank":           (0,        0,        0),
        "guidance":            ([1.0, 5.0], [1.0, 5.0], [6.0, 16.0]),
        "ema_decay":           (0.5,      0.5,      0.95),
        "guidance_boost":      (30.0,     30.0,     1.0),
    },
}
# fmt: on


def size_of(family: Family) -> Size:
    """Small is under 15M U-Net parameters. Large starts at 200M, below every pruned SD."""
    parameters = family.skeleton.num_parameters()
    return "small" if parameters < 15e6 else "medium" if parameters < 200e6 else "large"


def resolve(settings: SettingsT, family: Family, earlier: dict[str, Any]) -> SettingsT:
    """Fill in what the user left open, and refuse what this teacher cannot do.

    A resumed run passes the defaults that it started with as `earlier`.
    """
    given = settings.model_dump(exclude_unset=True)
    uses_lora = given.get("lora_rank", settings.uses_lora) > 0
    column = COLUMNS.index(size_of(family))
    rows = TABLE["all"] | TABLE["lora" if uses_lora else "full"]
    values = {name: row[column] for name, row in rows.items()}
    values["resolution"] = family.native_resolution or None
    if settings.uses_lora:
        values["guidance"] = TABLE["lora"]["guidance"][column]
    if not family.reads_text:
        values["guidance"] = [1.0]
    if settings.max_minutes:
        del values["max_steps"]
    if uses_lora:
        values["lora_alpha"] = given.get("lora_rank", values["lora_rank"])
    values |= earlier | given
    resolved = settings.parse(values)
    _check(resolved, family)
    return resolved


def _check(settings: MethodSettings, family: Family) -> None:
    name = settings.teacher
    if family.has_guidance_input:
        raise ToolkitError(f"{name} is already a distilled LCM; use its teacher instead.")
    if not settings.resolution or settings.resolution % family.resolution_multiple:
        raise ToolkitError(
            f"--resolution must be a multiple of {family.resolution_multiple} for {name}."
        )
    if not family.reads_text and max(settings.guidance) > 1:
        raise ToolkitError(f"{name} is unconditional, so --guidance does not apply; leave it out.")
    if settings.negative_prompt and max(settings.guidance) == 1:
        raise ToolkitError("--negative-prompt has no effect unless --guidance is above 1.")
    if settings.lora_rank and len(set(settings.guidance)) > 1:
        raise ToolkitError(
            "A LoRA has no guidance input: give --guidance one value, or train all weights with "
            "the method lcm."
        )
    if settings.lora_rank and settings.ema_decay:
        raise ToolkitError("A LoRA is its own target, so --ema-decay must be 0; leave it out.")
    if settings.lora_alpha and not settings.lora_rank:
        raise ToolkitError("--lora-alpha needs a LoRA: use the method lcm-lora or --lora-rank.")
