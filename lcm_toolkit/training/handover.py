"""From a run's checkpoints to what its user takes away."""

from pathlib import Path

from lcm_toolkit.console import say
from lcm_toolkit.errors import ToolkitError
from lcm_toolkit.evaluation.report import METRICS_FILE, write_report
from lcm_toolkit.evaluation.results import Comparison
from lcm_toolkit.evaluation.sheets import SHEET_FILE, save_sheet
from lcm_toolkit.export.card import write_card
from lcm_toolkit.export.single_file import write_single_file
from lcm_toolkit.export.student import Student, write_folder, write_lora_file
from lcm_toolkit.files import remove, visible_entries, write_text
from lcm_toolkit.methods.base_settings import MethodSettings
from lcm_toolkit.methods.settings import METHODS
from lcm_toolkit.models.families import Family, family_of
from lcm_toolkit.models.networks import EXPORTED
from lcm_toolkit.models.presets import source_of
from lcm_toolkit.settings import ExportSettings
from lcm_toolkit.training.checkpoints import Checkpoints
from lcm_toolkit.training.run_folder import RunFolder, as_yaml


def finish_run(
    settings: MethodSettings,
    family: Family,
    checkpoints: Checkpoints,
    comparison: Comparison | None,
) -> None:
    """Export the chosen checkpoint into the run's own folder, with its card and report."""
    folder, step, last = settings.output, checkpoints.chosen(), checkpoints.steps()[-1]
    if step != last:
        say(f"By step {last} different seeds gave nearly one picture, so this is step {step}.")
    student = _student(settings, family, checkpoints, step)
    as_lora = student.fits_lora_file
    write_folder(student, folder, as_lora)
    write_card(student, folder, as_lora, comparison)
    if comparison:
        save_sheet(comparison, folder / SHEET_FILE)
        say(comparison.verdict())
    else:  # a run that was carried on must not keep the pictures and scores of its former end
        for stale in (SHEET_FILE, METRICS_FILE):
            remove(folder / stale)
    write_report(
        folder, comparison, checkpoints.run.metrics(), checkpoints.best() if step == last else None
    )
    # The time limit is recorded as what it bought, so that the file repeats the run anywhere.
    bought = {
        "max_minutes": None,
        "max_steps": last,
        "max_samples": checkpoints.state(step).samples,
    }
    write_text(folder / "config.yaml", as_yaml(settings.model_copy(update=bought)))


def _student(
    settings: MethodSettings, family: Family, checkpoints: Checkpoints, step: int
) -> Student:
    collapsed = checkpoints.is_collapsed(step)
    if collapsed:
        say(f"At step {step} all seeds give nearly one picture; train longer, or use --init.")
    weights = checkpoints.tensors(step, EXPORTED if settings.exported_average else "student")
    return Student(settings, family, weights, step, collapsed)


def export_run(request: ExportSettings) -> Path:
    run = RunFolder(request.run)
    record = run.record() if run.exists() else None
    checkpoints = Checkpoints(run)
    if record is None or not (steps := checkpoints.steps()):
        raise ToolkitError(f"{request.run} is not a training run with a checkpoint.")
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
    if request.output.is_file() or visible_entries(request.output):
        raise ToolkitError(f"{request.output} already holds something; choose a new path.")

    settings = METHODS[record.method].parse(record.settings)
    family = family_of(source_of(settings))
    if family.digest() != record.teacher_digest:
        raise ToolkitError(f"The teacher {settings.teacher} has changed since this run.")
    as_lora, student = request.format == "lora", _student(settings, family, checkpoints, step)
    if student.has_flow_scheduler and request.format != "diffusers":
        raise ToolkitError("This model needs its custom pipeline, so its only format is diffusers.")
    if as_lora and not student.fits_lora_file:
        raise ToolkitError("Only a LoRA run on an SD or SDXL teacher gives a LoRA; use diffusers.")
    if request.format == "single-file":
        write_single_file(student, request.output, _guidance_to_bake(request, student))
    elif request.guidance:
        raise ToolkitError("--guidance is only for the single-file format.")
    elif as_lora and request.output.suffix == ".safetensors":
        write_lora_file(student, request.output)
    else:
        write_folder(student, request.output, as_lora)
        write_card(student, request.output, as_lora, None)
    say(f"Exported step {step} to {request.output}.")
    return request.output


def _guidance_to_bake(request: ExportSettings, student: Student) -> float:
    if not student.family.reads_text or request.output.suffix != ".safetensors":
        raise ToolkitError("A single file takes an SD or SDXL student and a .safetensors --output.")
    low, high = student.sampling()["guidance_range"]
    guidance = request.guidance or student.settings.usual_guidance
    if not low <= guidance <= high:
        raise ToolkitError(f"This student knows --guidance {low:g} to {high:g} only.")
    return guidance
