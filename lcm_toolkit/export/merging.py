"""Any model that `load` takes, written whole: a LoRA is merged into its base."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from lcm_toolkit.diffusion.guidance import add_guidance_input
from lcm_toolkit.errors import ToolkitError
from lcm_toolkit.export.workflow import write_workflow
from lcm_toolkit.export.writers import write_checkpoint, write_manifest, write_pipeline
from lcm_toolkit.families import family_of
from lcm_toolkit.files import staged
from lcm_toolkit.inference.locating import Located
from lcm_toolkit.inference.manifest import TEACHER_FIELDS
from lcm_toolkit.models.teacher import Teacher


def write_merged(model: Located, output: Path, as_file: bool, guidance: float | None) -> None:
    if model.family.source.has_flow_map_scheduler:
        raise ToolkitError("A flow map is exported from its training run only.")
    manifest, model = _manifest_of(model), _merged(model)
    family, source = model.family, model.family.source
    if as_file:
        # The file is fp16, and LoRAs are merged in fp32 either way. Baking guidance needs fp32.
        dtype = torch.float32 if family.has_guidance_input else torch.float16
        write_checkpoint(
            family, lambda: source.load(family.component, dtype), manifest, output, guidance
        )
        return
    network = source.load(family.component)
    is_unguided = manifest and "true_cfg_scale" not in manifest["sampling"]
    if is_unguided and family.has_single_files and not family.has_guidance_input:
        add_guidance_input(network)  # or stock pipelines would guide again
    with staged(output) as folder:
        scheduler = model.scheduler() or source.load("scheduler")
        write_pipeline(family, network, scheduler, manifest, folder)
        write_workflow(family, manifest, folder, as_lora=False)
        if manifest:
            write_manifest(family, manifest, folder)


def _manifest_of(model: Located) -> dict[str, Any]:
    """A merged LoRA's teacher is the base that it was merged into."""
    manifest = {name: value for name, value in model.manifest.items() if name != "files"}
    if not (manifest and model.teacher):
        return manifest
    teacher = model.teacher.model_dump(include=TEACHER_FIELDS, exclude_defaults=True)
    return manifest | {"teacher": teacher, "sources": model.family.source.marks()}


def _merged(model: Located) -> Located:
    if not (model.lora and (base := model.teacher)):
        return model
    styles = {
        "style_lora": [*base.style_lora, str(model.lora)],
        "style_weight": [*base.style_weights, 1.0],
    }
    return replace(model, family=family_of(Teacher(base.model_copy(update=styles))), lora=None)
