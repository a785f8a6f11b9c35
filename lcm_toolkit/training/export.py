"""From a run's checkpoints to what its user takes away."""

import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

from lcm_toolkit.console import say
from lcm_toolkit.errors import ToolkitError
from lcm_toolkit.evaluation.report import METRICS_FILE, write_report
from lcm_toolkit.evaluation.results import Comparison
from lcm_toolkit.evaluation.sheets import SHEET_FILE, save_sheet
from lcm_toolkit.export.card import CARD_FILE, card_text, with_edits
from lcm_toolkit.export.hub import Upload, digest_of
from lcm_toolkit.export.merging import write_merged
from lcm_toolkit.export.student import Student, write_folder, write_lora_file, write_single_file
from lcm_toolkit.export.workflow import workflow_path, write_workflow
from lcm_toolkit.families import family_of
from lcm_toolkit.files import files_under, read_text, staged, visible_entries, write_text
from lcm_toolkit.inference.locating import Located, locate
from lcm_toolkit.inference.manifest import MANIFEST_FILE, folder_manifest
from lcm_toolkit.loaders.source import LORA_FILE
from lcm_toolkit.loaders.weights import is_whole_safetensors
from lcm_toolkit.methods import METHODS
from lcm_toolkit.methods.base import Method
from lcm_toolkit.models.networks import EXPORTED
from lcm_toolkit.settings import ExportSettings, TrainSettings, flag
from lcm_toolkit.training.checkpoints import Checkpoints
from lcm_toolkit.training.record import RunRecord, model_inputs
from lcm_toolkit.training.run_folder import RunFolder, as_yaml


def finish_run(
    method: Method, checkpoints: Checkpoints, record: RunRecord, comparison: Comparison | None
) -> None:
    """Export the chosen checkpoint into the run's own folder, with its card and report."""
    run, step, last = checkpoints.run, checkpoints.chosen(), checkpoints.steps()[-1]
    settings = method.settings
    student = student_at(method, checkpoints, step)
    if step != last:
        fault = (
            "different seeds gave nearly one image"
            if checkpoints.is_collapsed(last)
            else "the student was measurably worse than the one that it started from"
        )
        say(
            remark
            := f"By step {last} {fault}, so this is {f'step {step}' if step else 'its start'}."
        )
        remark = " ".join(filter(None, (remark, student.outcome.remark)))
        student = replace(student, outcome=student.outcome._replace(remark=remark))
    as_lora = student.fits_lora_file
    earlier = _manifest_in(run.path)
    # A student whose checkpoint is lost may be further along than the run now is.
    dear = earlier["files"] if earlier.get("step", 0) > last else []
    card = edited = card_text(student, as_lora, comparison)
    if (run.path / CARD_FILE).is_file():
        if not record.cards and run.holds_student():  # format version 1 kept none
            former = replace(student, step=earlier.get("step", step))
            record.cards = [card_text(former, as_lora, comparison)]
        edited = with_edits(card, record.cards, read_text(run.path / CARD_FILE))
    record.cards.append(card)
    # A time limit is recorded as what it bought, so that the file repeats the run anywhere.
    bought = {"max_minutes": None, "max_steps": last}
    if settings.max_minutes:
        bought["max_samples"] = checkpoints.state(step).samples
    # A run that was carried on must not keep the images and scores of its former end.
    with run.publishing(record, (SHEET_FILE, METRICS_FILE), dear) as folder:
        write_folder(student, folder, as_lora)
        write_text(folder / CARD_FILE, edited)
        write_text(folder / "config.yaml", as_yaml(settings.model_copy(update=bought)))
        better = checkpoints.better_than_last() if step == last else None
        write_report(folder, comparison, run.metrics(), better)
        if comparison:
            save_sheet(comparison, folder / SHEET_FILE)
    record.cards, record.finished = [card], True
    run.save_record(record)
    if comparison:
        say(comparison.verdict())


def restore_student(method: Method, checkpoints: Checkpoints, record: RunRecord) -> None:
    """Export again whichever of a finished run's files are missing or cut short."""
    run = checkpoints.run
    manifest = _manifest_in(run.path)
    needed = [*manifest.get("files", []), MANIFEST_FILE, CARD_FILE]
    if not (lost := [name for name in needed if not _is_whole(run.path / name)]):
        return
    step = manifest.get("step", checkpoints.chosen() if checkpoints.steps() else None)
    if step not in checkpoints.exportable():
        raise ToolkitError(
            f"{run.path} has lost {lost[0]} and the checkpoint that it came from; restore one of "
            "them, or choose another --output."
        )
    student = student_at(method, checkpoints, step)
    with run.publishing(record) as folder:
        write_folder(student, folder, student.fits_lora_file)
        write_text(folder / CARD_FILE, card := card_text(student, student.fits_lora_file, None))
        for name in files_under(folder):
            if _is_whole(run.path / name):
                (folder / name).unlink()
        record.cards += [card] * (CARD_FILE in lost)
    say(f"Exported step {step} again, since {lost[0]} was missing or damaged.")


def _manifest_in(folder: Path) -> dict[str, Any]:
    return folder_manifest(folder) if _is_whole(folder / MANIFEST_FILE) else {}


def _is_whole(file: Path) -> bool:
    if file.suffix == ".safetensors":
        return is_whole_safetensors(file)
    return file.is_file() and file.stat().st_size > 0


def upload_for(settings: TrainSettings, record: RunRecord) -> Upload:
    """Refuses a repository that holds anything else, so it serves as a check before training."""
    known = {*record.written, *record.uploaded}
    upload = Upload(settings.output, str(settings.push_to_hub), settings.hub_public, known)
    record.uploaded = sorted({*record.uploaded, *upload.own.values()})
    return upload


def push_run(settings: TrainSettings, run: RunFolder, record: RunRecord) -> None:
    upload = upload_for(settings, record)
    files = upload.contents()
    record.uploaded = sorted({*record.uploaded, *map(digest_of, files.values())})
    run.save_record(record)
    say(f"Uploaded to {upload.push(files)}.")


def student_at(method: Method, checkpoints: Checkpoints, step: int) -> Student:
    collapsed = checkpoints.is_collapsed(step)
    if collapsed:
        say(f"At step {step} seeds give nearly one image at 1 or 4 steps; train on, or use --init.")
    outcome = method.outcome([row for row in checkpoints.run.metrics() if row["step"] <= step])
    if outcome.remark:
        say(outcome.remark)
    weights = checkpoints.tensors(step, EXPORTED if EXPORTED in method.spec.averages else "student")
    return Student(method, weights, step, collapsed, outcome)


def export(request: ExportSettings) -> Path:
    output, run = request.output, RunFolder(Path(request.model))
    is_file = output.suffix == ".safetensors"
    kind = request.format or ("single-file" if is_file else "diffusers")
    if request.guidance and kind != "single-file":
        raise ToolkitError("--guidance is only for the single-file format.")
    for path in (output, *[workflow_path(output)] * is_file):
        if path.is_file() or visible_entries(path):
            raise ToolkitError(f"{path} already holds something; choose a new path.")
    if kind == "lora" and (request.base or not run.exists()):
        raise ToolkitError("--format lora takes a training run, and no --base.")
    if run.exists():
        _export_run(request, run, kind)
    elif request.checkpoint is not None:
        raise ToolkitError(f"{request.model} is not a training run with a checkpoint.")
    else:
        given = request.teacher_parts(request.base or request.teacher)
        _export_model(request, locate(request.model, given), kind)
    return output


def _export_model(request: ExportSettings, model: Located, kind: str) -> None:
    if request.base and not model.teacher:
        raise ToolkitError(f"{request.model} is a whole model, and --base is for a LoRA.")
    write_merged(model, request.output, kind == "single-file", request.guidance)
    say(f"Exported to {request.output}.")


def _export_run(request: ExportSettings, run: RunFolder, kind: str) -> None:
    record, checkpoints = run.record(), Checkpoints(run)
    if record is None or not checkpoints.steps():
        raise ToolkitError(f"{request.model} is not a training run with a checkpoint.")
    steps = checkpoints.exportable()
    named: dict[int | str | None, int | None] = {
        None: checkpoints.chosen(),
        "last": steps[-1],
        "best": checkpoints.best(),
    }
    step = named.get(request.checkpoint, request.checkpoint)
    if not isinstance(step, int) or step not in steps:
        raise ToolkitError(
            f"This run has no checkpoint {request.checkpoint}; its steps are "
            f"{', '.join(map(str, steps))}."
        )

    method = method_of(record, run.path, request.teacher_parts(request.teacher))
    student, as_lora = student_at(method, checkpoints, step), kind == "lora"
    if student.needs_custom_code and kind != "diffusers":
        raise ToolkitError("This model needs its custom pipeline, so its only format is diffusers.")
    if (as_lora or request.base) and not student.fits_lora_file:
        raise ToolkitError("Only a LoRA run on an SD or SDXL teacher gives a LoRA; use diffusers.")
    if request.base:
        with tempfile.TemporaryDirectory() as scratch:
            write_lora_file(student, file := Path(scratch, LORA_FILE))
            parts = method.settings.model_dump(include={"vae", "style_lora", "teacher_config"})
            given = parts | request.teacher_parts(request.base)
            return _export_model(request, locate(file, given), kind)
    if kind == "single-file":
        write_single_file(student, request.output, request.guidance)
    elif as_lora and request.output.suffix == ".safetensors":
        write_lora_file(student, request.output)
        write_workflow(student.family, student.manifest(), request.output, as_lora=True)
    else:
        with staged(request.output) as folder:
            write_folder(student, folder, as_lora)
            write_text(folder / CARD_FILE, card_text(student, as_lora, None))
    return say(f"Exported step {step} to {request.output}.")


def method_of(record: RunRecord, folder: Path, given: dict[str, Any]) -> Method:
    """A run's method, on the very teacher that it had. `given` says where that has moved to."""
    places = record.locations(folder) | given
    for name in ("teacher", "vae", "style_lora"):
        for place in map(Path, places[name] if name == "style_lora" else [places[name] or ""]):
            if place.is_absolute() and not place.exists():
                raise ToolkitError(
                    f"{place} has moved or gone; give its new path with {flag(name)}."
                )
    method_class = METHODS[record.method]
    settings = method_class.Settings.parse(record.settings | places)
    family = family_of(method_class.source(settings))
    family.source.variants.chosen |= record.variants
    inputs = model_inputs(settings, family)
    if "vae" in given and not record.settings["vae"]:
        raise ToolkitError("This run had no --vae; leave it out.")
    if changed := record.changed_inputs(inputs):
        raise ToolkitError(
            f"Since this run, {' and '.join(changed)}; give what it was trained with."
        )
    return method_class(settings, family)
