"""What a student's files say about it."""

import json
from pathlib import Path
from typing import Any

import yaml
from huggingface_hub.repocard import metadata_load
from safetensors import SafetensorError, safe_open

from lcm_toolkit.errors import ToolkitError, first_line
from lcm_toolkit.files import read_json, read_versioned_json, unversioned
from lcm_toolkit.settings import TeacherSettings

FORMAT_VERSION = 1
MANIFEST_FILE = "student.json"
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
        raise ToolkitError(f"{file} is not a LoRA; a whole checkpoint must be a diffusers folder.")
    if HEADER_FIELD not in header:
        return {}
    return unversioned(json.loads(header[HEADER_FIELD]), FORMAT_VERSION, file)


def card_metadata(folder: Path) -> dict[str, Any]:
    """The header of a model's card. A missing or malformed one says nothing."""
    try:
        return metadata_load(folder / "README.md") or {}
    except OSError, ValueError, yaml.YAMLError:
        return {}


def run_settings(folder: Path) -> dict[str, Any]:
    """Those that a student was trained with, if it is still in its run's folder."""
    record = folder / "run.json"
    return read_json(record)["settings"] if record.is_file() else {}


def teacher_of(
    folder: Path, manifest: dict[str, Any], base: str | Path | None
) -> TeacherSettings | None:
    """The manifest names what is on the Hub, the run's record what is local, a card anyone's."""
    named = card_metadata(folder).get("base_model")
    values = {"teacher": named[0] if isinstance(named, list) and named else named}
    values |= manifest.get("teacher", {})
    if manifest and (stored := run_settings(folder)):
        values |= {name: stored.get(name) for name in TeacherSettings.model_fields}
    if base:
        values |= {"teacher": base} | ({} if Path(base).is_file() else {"teacher_config": None})
    return TeacherSettings.parse(values) if values["teacher"] else None
