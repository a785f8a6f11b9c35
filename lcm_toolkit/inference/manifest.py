"""What a student's files say about it."""

from pathlib import Path
from typing import Any

import yaml
from huggingface_hub.repocard import metadata_load

from lcm_toolkit.errors import ToolkitError
from lcm_toolkit.files import parse_json, read_versioned_json, unversioned
from lcm_toolkit.loaders.marks import find, likely_places, relocated
from lcm_toolkit.loaders.source import single_file
from lcm_toolkit.settings import TeacherSettings, flag, recorded_settings

FORMAT_VERSION = 2
MANIFEST_FILE = "student.json"
# A single file repeats the manifest in its header, since it often travels alone.
HEADER_FIELD = "lcm_toolkit"
# The teacher's settings that a manifest holds as they are. Its locations are `sources`.
TEACHER_FIELDS = {"style_weight", "negative_prompt", "clip_skip", "max_sequence_length"}
# What a missing source is called, and the keyword of `load` that gives it.
SOURCES = {
    "teacher": ("base model", "base"),
    "vae": ("VAE", "vae"),
    "style_lora": ("style LoRA", "style_lora"),
}


def folder_manifest(folder: Path) -> dict[str, Any]:
    """Empty for a student that lcm_toolkit did not make."""
    path = folder / MANIFEST_FILE
    return read_versioned_json(path, FORMAT_VERSION) if path.is_file() else {}


def file_manifest(file: Path, header: dict[str, str]) -> dict[str, Any]:
    if HEADER_FIELD not in header:
        return {}
    return unversioned(parse_json(header[HEADER_FIELD], file), FORMAT_VERSION, file)


def card_metadata(folder: Path) -> dict[str, Any]:
    """The header of a model's card. A missing or malformed one says nothing."""
    try:
        return metadata_load(folder / "README.md") or {}
    except OSError, ValueError, RecursionError, yaml.YAMLError:
        return {}


def teacher_of(
    folder: Path, manifest: dict[str, Any], given: dict[str, Any]
) -> TeacherSettings | None:
    """What the user gives comes first, then what the manifest names, then anyone's model card."""
    folder, named = folder.resolve(), card_metadata(folder).get("base_model")
    named = named[0] if isinstance(named, list) and named else named
    given = {name: value for name, value in given.items() if value}
    stored = recorded_settings(folder) if manifest else {}
    values = {"teacher": named} | manifest.get("teacher", {})
    if stored and "sources" not in manifest:  # format version 1 left local ones to the run
        values |= {name: stored.get(name) for name in TeacherSettings.model_fields}
        values |= {
            name: relocated(stored[name], stored["output"], folder)
            for name in (*SOURCES, "teacher_config")
        }

    def found(name: str, source: Any) -> Any:
        if not isinstance(source, dict):
            return [found(name, one) for one in source] if isinstance(source, list) else source
        places = likely_places(stored.get(name), stored.get("output", ""), folder)
        place = find(source, places, folder) or values.get(name)  # type: ignore[arg-type]
        if not place and name in SOURCES:
            noun, keyword = SOURCES[name]
            flags = "--base (in evaluate, --teacher)" if name == "teacher" else flag(name)
            raise ToolkitError(
                f"The student in {folder} needs the {noun} {source['name']}, which was not found "
                f"as it was in training; give it with {keyword}= or {flags}."
            )
        return place

    values |= {k: found(k, x) for k, x in manifest.get("sources", {}).items() if k not in given}
    if "prediction_type" in (schedule := manifest.get("schedule", {})):
        zero_snr, kind = schedule["rescale_betas_zero_snr"], schedule["prediction_type"]
        values |= {"zero_snr": zero_snr} | ({} if kind == "sample" else {"prediction_type": kind})
    values |= given
    if not values["teacher"]:
        return None
    is_file = bool(single_file(values["teacher"]))
    return TeacherSettings.parse(values | ({} if is_file else {"teacher_config": None}))
