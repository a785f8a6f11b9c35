"""The flags that the READMEs of diffusers' consistency-distillation scripts use."""

import argparse
import os
from pathlib import Path
from typing import Any

from lcm_toolkit.errors import ToolkitError

GUIDE = "the table in docs/migrating.md"
# Each of their flags, and the setting that takes its value. None marks one handled below.
VALUES = {
    "pretrained_teacher_model": "teacher",
    "pretrained_vae_model_name_or_path": "vae",
    "train_shards_path_or_url": "data",
    "dataset_name": "data",
    "output_dir": "output",
    "mixed_precision": "mixed_precision",
    "learning_rate": "learning_rate",
    "lr_scheduler": "learning_rate_decay",
    "lr_warmup_steps": "warmup_steps",
    "adam_weight_decay": "weight_decay",
    "loss_type": "loss",
    "ema_decay": "ema_decay",
    "lora_rank": "lora_rank",
    "max_train_steps": "max_steps",
    "max_train_samples": "max_samples",
    "validation_steps": "validate_every",
    "checkpointing_steps": "checkpoint_every",
    "checkpoints_total_limit": "keep_checkpoints",
    "report_to": "report_to",
    "train_batch_size": "device_batch_size",
    "gradient_accumulation_steps": None,
    "resume_from_checkpoint": None,
    "dataloader_num_workers": None,
}
SWITCHES: dict[str, dict[str, Any]] = {
    "gradient_checkpointing": {"gradient_checkpointing": True},
    "use_8bit_adam": {"optimizer": "adamw-8bit"},
    "use_fix_crop_and_size": {"aspect_buckets": False},
    "enable_xformers_memory_efficient_attention": {"attention": "xformers"},
    "push_to_hub": {},
}


def translate(arguments: list[str]) -> dict[str, Any]:
    """Turn the arguments that our own flags left over into settings."""
    parser = argparse.ArgumentParser(
        allow_abbrev=False, exit_on_error=False, argument_default=argparse.SUPPRESS, add_help=False
    )
    for name in VALUES:
        parser.add_argument(
            f"--{name}",
            type=int if name in ("train_batch_size", "gradient_accumulation_steps") else str,
        )
    for name in SWITCHES:
        parser.add_argument(f"--{name}", action="store_true")
    try:
        parsed, unknown = parser.parse_known_args(arguments)
    except argparse.ArgumentError as error:
        raise ToolkitError(f"Bad {error}.") from error
    if unknown:
        raise ToolkitError(f"{unknown[0].partition('=')[0]} is not supported; see {GUIDE}.")
    given = vars(parsed)
    if given.get("resume_from_checkpoint", "latest") != "latest":
        raise ToolkitError(f"A run always resumes from its latest checkpoint; see {GUIDE}.")

    settings = {target: given[name] for name, target in VALUES.items() if target and name in given}
    for name in SWITCHES.keys() & given.keys():
        settings |= SWITCHES[name]
    if given.keys() & {"train_batch_size", "gradient_accumulation_steps"}:
        per_process = given.get("train_batch_size", 16) * given.get(
            "gradient_accumulation_steps", 1
        )
        settings["batch_size"] = per_process * int(os.environ.get("WORLD_SIZE", 1))
    if "push_to_hub" in given:
        settings["push_to_hub"] = Path(settings.get("output", "")).name
    return settings
