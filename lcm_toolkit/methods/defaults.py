"""The one table of defaults, by model size and by what is trained.

The large rows are the published settings for Stable Diffusion. Change them only on evidence
from real Stable Diffusion weights: what suits a small teacher would wreck those runs.
"""

from typing import Any, Literal

from lcm_toolkit.errors import ToolkitError
from lcm_toolkit.methods.base_settings import MethodSettings
from lcm_toolkit.models.earlier_student import EarlierStudent
from lcm_toolkit.models.families import Family, Flow

type Size = Literal["small", "medium", "large"]

# fmt: off
COLUMNS: tuple[Size, ...] = ("small", "medium", "large")
# A row that is not a tuple holds for every size.
TABLE: dict[str, dict[str, Any]] = {
    "all": {
        "max_steps":           (1000,     1000,     1000),
        "batch_size":          (16,       8,        12),
        "learning_rate_decay": ("linear", "linear", "constant"),
        "warmup_steps":        (10,       10,       0),
        "optimizer":           "adamw",
        "skip_steps":          (200,      100,      20),
        "solver":              "ddim",
        "loss":                "huber",
        "noise_discount":      0.0,
        "one_step_share":      (0.5,      0.5,      0.25),
        "draw_steps":          (10,       10,       12),
    },
    "lora": {
        "learning_rate":       (4e-3,     3e-4,     1e-4),
        "lora_rank":           (16,       32,       64),
        "skip_steps":          (200,      20,       20),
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
    "scratch": {
        "max_steps":           (3000,     100_000,  400_000),
        "batch_size":          (32,       256,      256),
        "learning_rate":       (4e-3,     1e-4,     1e-4),
        "learning_rate_decay": ("linear", "constant", "constant"),
        "warmup_steps":        (50,       0,        0),
        "export_decay":        (0.0,      0.9999,   0.9999),
        "guidance_boost":      1.0,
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
        "max_steps":            (300,      500,      500),
        "ema_decay":            (0.0,      0.0,      0.0),
        "critic_steps":         (2,        2,        5),
        "adversarial_weight":   (5e-3,     5e-3,     5e-3),
        "min_batches":          (200,      100,      0),
        "finish_share":         (0.7,      0.5,      0.5),
        "earliest_finish":      (120,      120,      170),
        "finish_guidance_share": (0.2,     0.2,      1.0),
    },
    "auto lora": {
        "optimizer":            ("muon",   "adamw",  "adamw"),
        "learning_rate":        (4e-3,     1e-3,     1e-4),
        "batch_size":           (32,       8,        12),
        "solver":               ("heun",   "ddim",   "ddim"),
        "skip_steps":           (120,      20,       20),
        "loss":                 ("whole-huber", "huber", "huber"),
        "noise_discount":       (0.25,     0.0,      0.0),
        "finish_share":         (0.0,      0.5,      0.5),
        "finish_learning_rate": (2e-4,     1e-4,     5e-5),
        "critic_learning_rate": (2e-3,     3e-4,     5e-5),
    },
    "auto full": {
        "finish_learning_rate": (5e-5,     1e-5,     5e-7),
        "critic_learning_rate": (2e-4,     4e-5,     5e-7),
    },
    "flow map": {
        "ema_decay":            0.0,
        "guidance_boost":       1.0,
        "adam_beta1":           0.9,
        "adam_beta2":           (0.99,     0.999,    0.999),
        "time_scale":           (10.0,     1.0,      1.0),
        "path":                 "linear",
        "data_spread":          1.0,
        "time_sampler":         "uniform",
        "time_mean":            -0.4,
        "time_deviation":       1.0,
        "one_step_share":       0.0,
        "end_time":             "fixed",
        "gradual_share":        (0.033,    0.033,    0.017),
        "curriculum":           "root",
        "distance":             "l2",
        "gap_weighting":        False,
        "adaptive_power":       0.0,
        "adaptive_constant":    0.01,
        "learned_weighting":    False,
        "tangent_warmup":       0.0,
    },
    "flow map taught": {
        "export_decay":         0.0,
    },
    "cd": {
        "path":                 "edm",
        "data_spread":          0.5,
        "solver":               "heun",
        "grid_size":            ([10],     [18],     [40]),
        "distance":             ("huber",  "l2",     "l2"),
        "gap_weighting":        (True,     False,    False),
    },
    "cd full": {
        "ema_decay":            (0.5,      0.5,      0.95),
    },
    "ct": {
        "path":                 "edm",
        "data_spread":          0.5,
        "grid_size":            ([2, 12],  [2, 151], [2, 201]),
        "ema_decay":            (0.5,      0.9,      0.95),
    },
    "ict": {
        "path":                 "edm",
        "data_spread":          0.5,
        "time_sampler":         "lognormal",
        "time_mean":            -1.1,
        "time_deviation":       2.0,
        "curriculum":           "doubling",
        "grid_size":            ([11, 41], [11, 1281], [11, 1281]),
        "distance":             "huber",
        "gap_weighting":        True,
    },
    "imm": {
        "data_spread":          0.5,
        "time_scale":           (10.0,     1000.0,   1000.0),
        "end_time":             "random",
        "grid_size":            ([129],    [4097],   [4097]),
        "distance":             "mmd",
    },
    "scm": {
        "path":                 "cosine",
        "data_spread":          0.5,
        "time_sampler":         "lognormal",
        "time_mean":            -1.0,
        "time_deviation":       1.4,
        "learned_weighting":    True,
        "tangent_warmup":       0.025,
        "adam_beta1":           (0.0,      0.9,      0.9),
    },
    "scm taught": {
        "time_mean":            (-0.3,     -1.0,     -1.0),
    },
    "scm lora": {
        "learning_rate":        (2e-3,     3e-4,     1e-4),
    },
    "shortcut": {
        "end_time":             "random",
        "jump_share":           (0.25,     0.125,    0.125),
        "finest_steps":         (16,       128,      128),
        "ema_decay":            (0.0,      0.999,    0.999),
    },
    "meanflow": {
        "adam_beta2":           0.95,
        "time_sampler":         "lognormal",
        "end_time":             "random",
        "jump_share":           0.25,
        "adaptive_power":       1.0,
    },
    # The paper's times all but miss the jump from a teacher's last timestep to the data.
    "meanflow taught": {
        "time_sampler":         "uniform",
        "end_time":             "gradual",
        "gradual_share":        1.0,
        "jump_share":           (0.75,     0.25,     0.25),
        "adaptive_power":       (0.5,      1.0,      1.0),
        "adam_beta1":           (0.0,      0.9,      0.9),
    },
    "meanflow lora": {
        "learning_rate":        (2e-3,     3e-4,     1e-4),
    },
    "esc": {
        "end_time":             "gradual",
        "adaptive_constant":    0.001,
        "learned_weighting":    True,
        "plug_in_share":        (0.5,      0.5,      0.2),
        "class_group_size":     (2,        32,       32),
    },
}
# fmt: on


def size_of(family: Family) -> Size:
    """Small is under 15M U-Net parameters. Large starts at 200M, below every pruned SD."""
    parameters = family.skeleton.num_parameters()
    return "small" if parameters < 15e6 else "medium" if parameters < 200e6 else "large"


def resolve[S: MethodSettings](
    settings: S,
    family: Family,
    earlier: dict[str, Any],
    start: EarlierStudent | None = None,
) -> S:
    """Fill in what the user left open, and refuse what this teacher cannot do.

    A resumed run passes the defaults that it started with as `earlier`.
    """
    given, column = settings.model_dump(exclude_unset=True), COLUMNS.index(size_of(family))
    is_flow = isinstance(family, Flow)
    usual_rank = TABLE["lora"]["lora_rank"][column] if settings.uses_lora and not is_flow else 0
    asked_rank = (earlier | given).get("lora_rank")
    rank = usual_rank if asked_rank is None else asked_rank
    if start:
        rank = start.rank_for(asked_rank, usual_rank)
    trained = "scratch" if settings.preset else "lora" if rank else "full"
    rows = TABLE["all"] | TABLE[trained]
    if settings.uses_lora:
        rows["guidance"] = TABLE["lora"]["guidance"]
    for group in (*settings.shared_defaults, settings.method):
        for kind in ("", " taught" if settings.teacher else "", f" {trained}"):
            rows |= TABLE.get(group + kind, {})
    if not family.reads_text:
        rows |= {"guidance": [1.0], "weighting": "exponential"}
    if family.image_components:
        rows["data_spread"] = 1.0  # as latents are scaled
    values = {
        name: row[column] if isinstance(row, tuple) else row
        for name, row in rows.items()
        if name in type(settings).model_fields
    }
    if settings.preset:
        values["latent_shift"] = family.latent_shift
    values["resolution"] = family.native_resolution or None
    if settings.max_minutes:
        del values["max_steps"]
    values |= {"lora_rank": rank, "lora_alpha": rank or None}
    values |= earlier | given
    resolved = settings.parse(values)
    _check(resolved, family)
    return resolved


def _check(settings: MethodSettings, family: Family) -> None:
    name = settings.teacher or settings.preset
    if family.is_few_step:
        raise ToolkitError(f"{name} is already a few-step model; use its teacher instead.")
    if isinstance(family, Flow) and not settings.is_flow_map:
        raise ToolkitError(f"{name} is a flow model, which cd, scm and meanflow distil.")
    if (
        settings.teacher
        and isinstance(family, Flow)
        and settings.resolution != family.native_resolution
    ):
        raise ToolkitError(f"{name} draws one size only; leave out --resolution.")
    if isinstance(family, Flow) and (settings.prediction_type or settings.zero_snr is not None):
        raise ToolkitError(f"{name} has no noise schedule for --prediction-type or --zero-snr.")
    if not settings.resolution or settings.resolution % family.resolution_multiple:
        raise ToolkitError(
            f"--resolution must be a multiple of {family.resolution_multiple} for {name}."
        )
    if not family.takes_prompts and max(settings.guidance) > 1:
        raise ToolkitError(f"{name} is unconditional, so --guidance does not apply; leave it out.")
    if settings.negative_prompt and max(settings.guidance) == 1:
        raise ToolkitError("--negative-prompt has no effect unless --guidance is above 1.")
    if settings.lora_rank and len(set(settings.guidance)) > 1:
        raise ToolkitError(
            "A LoRA has no guidance input: give --guidance one value, or train all weights with "
            "the method lcm."
        )
    if settings.lora_rank and (settings.ema_decay or settings.exported_average):
        raise ToolkitError("A LoRA keeps no average; leave out --ema-decay and --export-decay.")
    if settings.optimizer == "muon" and not settings.lora_rank:
        raise ToolkitError("--optimizer muon needs a LoRA: use the method lcm-lora or --lora-rank.")
    if settings.lora_alpha and not settings.lora_rank:
        raise ToolkitError("--lora-alpha needs a LoRA: use the method lcm-lora or --lora-rank.")
