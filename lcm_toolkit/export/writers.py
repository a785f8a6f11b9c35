"""The formats that a model is written in."""

import copy
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import diffusers
from safetensors.torch import save_file
from torch import Tensor

from lcm_toolkit.errors import ToolkitError
from lcm_toolkit.export.workflow import write_workflow
from lcm_toolkit.families import Family
from lcm_toolkit.families.pipeline_classes import build_pipeline
from lcm_toolkit.files import atomic, files_under, write_versioned_json
from lcm_toolkit.inference.manifest import FORMAT_VERSION, HEADER_FIELD, MANIFEST_FILE
from lcm_toolkit.pipelines.few_step import copy_code
from lcm_toolkit.pipelines.scheduling_few_step import STUDENT_KEY, USUAL_TRAINING, follows_path


def write_tensors(
    family: Family, tensors: dict[str, Tensor], manifest: dict[str, Any], path: Path, is_lora: bool
) -> None:
    """Its header repeats any manifest, since such a file often travels alone."""
    header = family.file_header(is_lora) | {"format": "pt"}
    if manifest:
        header[HEADER_FIELD] = json.dumps({"format_version": FORMAT_VERSION, **manifest})
    with atomic(path) as partial:
        save_file({name: x.contiguous() for name, x in tensors.items()}, partial, header)


def write_checkpoint(
    family: Family,
    network: Callable[[], Any],
    manifest: dict[str, Any],
    path: Path,
    guidance: float | None,
) -> None:
    """One file with one guidance baked in, and its workflow beside it."""
    if not family.has_single_files or path.suffix != ".safetensors":
        raise ToolkitError("A single file takes an SD or SDXL student and a .safetensors --output.")
    sampling = manifest.get("sampling", {})
    if guidance and not ("guidance_range" in sampling or family.has_guidance_input):
        raise ToolkitError("This model has no guidance input; leave out --guidance.")
    guidance = guidance or (USUAL_TRAINING | sampling)["guidance_scale"]
    low, high = sampling.get("guidance_range", (guidance, guidance))
    if not low <= guidance <= high:
        raise ToolkitError(f"This student knows --guidance {low:g} to {high:g} only.")
    if "guidance_range" in sampling:
        baked = {"guidance_scale": guidance, "guidance_range": [guidance, guidance]}
        manifest = manifest | {"sampling": sampling | baked}
    write_tensors(family, family.single_file_tensors(network(), guidance), manifest, path, False)
    write_workflow(family, manifest, path, as_lora=False)


def write_pipeline(
    family: Family, network: Any, scheduler: Any, manifest: dict[str, Any], folder: Path
) -> None:
    scheduler = copy.deepcopy(scheduler)
    if manifest:
        scheduler.register_to_config(**{STUDENT_KEY: manifest["sampling"]})
    pipeline_class = family.custom_pipeline if follows_path(scheduler) else family.pipeline_class()
    parts = {family.component: network, "scheduler": scheduler}
    pipeline = build_pipeline(pipeline_class, family.source, **parts)
    for component in pipeline.components.values():
        if isinstance(component, diffusers.ModelMixin):
            component.register_to_config(_name_or_path="")  # it would give away a local path
    pipeline.save_pretrained(folder)


def write_manifest(family: Family, manifest: dict[str, Any], folder: Path) -> None:
    """Add the pipeline's code to a student's folder, and then the list of all that is there."""
    if family.custom_pipeline:
        copy_code(family.custom_pipeline, folder)
    listed = manifest | {"files": files_under(folder)}
    write_versioned_json(folder / MANIFEST_FILE, FORMAT_VERSION, listed)
