"""What a student's files say about it."""

import json
from pathlib import Path
from typing import Any

import yaml
from huggingface_hub.repocard import metadata_load
from safetensors import SafetensorError, safe_open

from lcm_toolkit.errors import ToolkitError, first_line
from lcm_toolkit.files import read_json, read_versioned_json, unversioned
from lcm_toolkit.models.source import ModelSource

FORMAT_VERSION = 1
MANIFEST_FILE = "student.json"
LORA_FILE = "pytorch_lora_weights.safetensors"
# A LoRA file repeats the manifest in its header, since it often travels alone.
HEADER_FIELD = "lcm_toolkit"


def folder_manifest(folder: Path) -> dict[str, Any]:
    """Empty for a student that lcm_toolkit did not make."""
    path = folder / MANIFEST_FILE
    return read_versioned_json(path, FORMAT_VERSION) if path.is_file() else {}


def lora_manifest(file: Path) -> dict[str, Any]:
    try:
        with safe_open(file, "pt") as weights:
            header, keys = weights.metadata() or {}, weights.keys()
    except SafetensorError as error:
        raise ToolkitError(f"{file} is not a safetensors file: {first_line(error)}.") from error
    if not any("lora" in key for key in keys):
        raise ToolkitError(f"{file} is not a LoRA; a full student must be a diffusers folder.")
    if HEADER_FIELD not in header:
        return {}
    return unversioned(json.loads(header[HEADER_FIELD]), FORMAT_VERSION, file)


def card_metadata(source: ModelSource) -> dict[str, Any]:
    """The header of a model's card. A missing or malformed one says nothing."""
    try:
        return metadata_load(source.folder / "README.md") or {}
    except (OSError, ValueError, yaml.YAMLError):
        return {}


def teacher_of(source: ModelSource, manifest: dict[str, Any]) -> str | None:
    """The manifest names a Hub teacher, the run's record a local one, and a card anyone's."""
    if manifest.get("teacher"):
        return manifest["teacher"]
    if manifest and (record := source.folder / "run.json").is_file() and not source.repo_id:
        return read_json(record)["settings"]["teacher"]
    named = card_metadata(source).get("base_model")
    named = named[0] if isinstance(named, list) and named else named
    return named if isinstance(named, str) else None
