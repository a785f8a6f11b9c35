"""The one table of defaults, by model size and by what is trained.

The large rows are the published settings for Stable Diffusion. Change them only on evidence
from real Stable Diffusion weights: what suits a small teacher would wreck those runs.
"""

from typing import Any, Literal, TypeVar

from lcm_toolkit.errors import ToolkitError
from lcm_toolkit.methods.settings import MethodSettings
from lcm_toolkit.models.earlier_student import EarlierStudent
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
        "one_step_share":      (0.5,      0.5,      0.25),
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
    # A method's own rows override those above.
    "add": {
        "guidance":             ([3.0],    [3.0],    [7.5]),
        "ema_decay":            (0.0,      0.0,      0.0),
        "critic_learning_rate": (2e-3,     2e-3,     2e-3),
        "adversarial_weight":   (0.2,      1.0,      1.0),
        "colour_jitter":        (0.2,      0.2,      1.0),
        "weighting":            ("exponential", "exponential", "nfsd"),
        "distil_in":            ("pixels", "pixels", "pixels"),
        "discriminator_size":   (56,       56,       224),
    },
    "add lora": {
        "learning_rate":        (3e-4,     2e-4,     5e-5),
    },
    "add full": {
        "learning_rate":        (1e-4,     2e-5,     1e-6),
    },
    "dmd2": {
        "guidance":             ([1.5],    [1.5],    [8.0]),
        "ema_decay":            (0.0,      0.0,      0.0),
        "critic_steps":         (2,        2,        5),
        "adversarial_weight":   (5e-3,     5e-3,     5e-3),
    },
    "dmd2 lora": {
        "learning_rate":        (2e-4,     1e-4,     5e-5),
        "critic_learning_rate": (2e-3,     3e-4,     5e-5),
    },
    "dmd2 full": {
        "learning_rate":        (5e-5,     1e-5,     5e-7),
        "critic_learning_rate": (2e-4,     4e-5,     5e-7),
    },
    "auto": {
        "max_steps":            (500,      500,      500),
        "ema_decay":            (0.0,      0.0,      0.0),
        "critic_steps":         (2,        2,        5),
        "adversarial_weight":   (5e-3,     5e-3,     5e-3),
        "finish_share":         (0.6,      0.5,      0.5),
        "finish_guidance_share": (0.25,    0.25,     1.0),
    },
    "auto lora": {
        "finish_learning_rate": (2e-4,     1e-4,     5e-5),
        "critic_learning_rate": (2e-3,     3e-4,     5e-5),
    },
    "auto full": {
        "finish_learning_rate": (5e-5,     1e-5,     5e-7),
        "critic_learning_rate": (2e-4,     4e-5,     5e-7),
    },
}
# fmt: on


def size_of(family: Family) -> Size:
    """Small is under 15M U-Net parameters. Large starts at 200M, below every pruned SD."""
    parameters = family.skeleton.num_parameters()
    return "small" if parameters < 15e6 else "medium" if parameters < 200e6 else "large"


def resolve(
    settings: SettingsT,
    family: Family,
    earlier: dict[str, Any],
    start: EarlierStudent | None = None,
) -> SettingsT:
    """Fill in what the user left open, and refuse what this teacher cannot do.

    A resumed run passes the defaults that it started with as `earlier`.
    """
    given, column = settings.model_dump(exclude_unset=True), COLUMNS.index(size_of(family))
    usual_rank = TABLE["lora"]["lora_rank"][column] if settings.uses_lora else 0
    asked_rank = (earlier | given).get("lora_rank")
    rank = usual_rank if asked_rank is None else asked_rank
    if start:
        rank = start.rank_for(asked_rank, usual_rank)
    trained = "lora" if rank else "full"
    rows = TABLE["all"] | TABLE[trained]
    if settings.uses_lora:
        rows["guidance"] = TABLE["lora"]["guidance"]
    rows |= TABLE.get(settings.method, {}) | TABLE.get(f"{settings.method} {trained}", {})
    values = {
        name: row[column] for name, row in rows.items() if name in type(settings).model_fields
    }
    values["resolution"] = family.native_resolution or None
    if not family.reads_text:
        values["guidance"] = [1.0]
        values |= {"weighting": "exponential"} if "weighting" in values else {}
    if settings.max_minutes:
        del values["max_steps"]
    values |= {"lora_rank": rank, "lora_alpha": rank or None}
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
