"""Where a student's parts are, and how it is sampled, before any weights are loaded."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from diffusers import LCMScheduler, TCDScheduler

from lcm_toolkit.console import plural, say
from lcm_toolkit.errors import ToolkitError
from lcm_toolkit.families import Family, family_of
from lcm_toolkit.families.ldm_reader import SingleFile
from lcm_toolkit.inference.manifest import file_manifest, folder_manifest, teacher_of
from lcm_toolkit.inference.published import FINE_TUNING_FIELDS, TITLE_FIELDS, recipe_for, steps_in
from lcm_toolkit.inference.schedulers import SAMPLERS, scheduler_for
from lcm_toolkit.loaders.lora_file import holds_adapter
from lcm_toolkit.loaders.source import LORA_FILE, ModelSource, single_file
from lcm_toolkit.models.teacher import Teacher, WithOtherNetwork
from lcm_toolkit.pipelines.scheduling_few_step import STUDENT_KEY, is_turbo
from lcm_toolkit.settings import TeacherSettings

# Files that are known by the name of their folder.
USUAL_NAMES = (LORA_FILE, "adapter_model.safetensors", "diffusion_pytorch_model.safetensors")


@dataclass(frozen=True)
class Located:
    family: Family  # of the pipeline to load: the student itself, or a LoRA's base
    lora: Path | None
    # It has no `sampling` if the model is undistilled.
    manifest: dict[str, Any]
    teacher: TeacherSettings | None
    # Whether the scheduler among its files is the one to sample with.
    has_scheduler: bool = False

    def scheduler(self) -> Any:
        """What a few-step pipeline is given; None for an undistilled model."""
        source = self.family.source
        if not (self.has_scheduler or source.has_flow_map_scheduler):
            return (
                scheduler_for(self.family, self.manifest) if "sampling" in self.manifest else None
            )
        scheduler = source.load("scheduler")
        if STUDENT_KEY not in scheduler.config and not source.has_flow_map_scheduler:
            scheduler.register_to_config(**{STUDENT_KEY: self.manifest["sampling"]})
        return scheduler


def locate(model: str | Path, given: dict[str, Any], *, needs_teacher: bool = False) -> Located:
    """`given` holds the user's own teacher settings, if any."""
    given = {name: value for name, value in given.items() if value not in (None, [], "")}
    if not (path := single_file(model)):
        source = ModelSource(model)
        if source.is_pipeline:
            return _pipeline(model, source, given, needs_teacher)
        if source.is_lone_model:
            teacher = _base_of(model, source.folder, {}, given)
            student = Located(family_of(WithOtherNetwork(teacher, model)), None, {}, teacher)
            return _with_sampling(student, [Path(model).name])
        path = source.lora_file()
    file = SingleFile(path)
    manifest = file_manifest(path, file.header)
    if file.family:
        student = _checkpoint(model, file, manifest, given, needs_teacher)
    elif holds_adapter(file.keys):
        teacher = _base_of(model, path.parent, manifest, given)
        student = Located(family_of(Teacher(teacher)), path, manifest, teacher)
    elif file.first_layer:
        teacher = _base_of(model, path.parent, {}, given)
        student = Located(family_of(WithOtherNetwork(teacher, path)), None, {}, teacher)
    else:
        raise ToolkitError(f"{path} is not a LoRA, nor an SD1.x, SD2.x or SDXL base checkpoint.")
    is_fine_tune = not FINE_TUNING_FIELDS.isdisjoint(file.header)
    return _with_sampling(student, _names_of(file), is_fine_tune)


def _pipeline(
    model: str | Path, source: ModelSource, given: dict[str, Any], needs_teacher: bool
) -> Located:
    if not needs_teacher and (given.get("vae") or given.get("style_lora")):
        raise ToolkitError(f"{model} is a whole pipeline, which takes no other VAE or style.")
    manifest = folder_manifest(source.folder)
    teacher = teacher_of(source.folder, manifest, given) if needs_teacher else None
    if "clip_skip" in given:
        source = Teacher(TeacherSettings.parse({"teacher": model, "clip_skip": given["clip_skip"]}))
    return _folder_sampling(Located(family_of(source), None, manifest, teacher))


def _checkpoint(
    model: str | Path,
    file: SingleFile,
    manifest: dict[str, Any],
    given: dict[str, Any],
    needs_teacher: bool,
) -> Located:
    """With `needs_teacher`, what is given is the teacher's, and only fills this file's gaps."""
    if (
        manifest.get("sources", {}).get("style_lora")
        and "style_lora" in given
        and not needs_teacher
    ):
        raise ToolkitError(f"{model} has its styles merged in already; leave out --style-lora.")
    own = given | {"teacher": model}
    if needs_teacher:
        own |= {"style_lora": None} | ({"vae": None} if file.has_vae else {})
    own |= {"teacher_config": None} if file.has_configs else {}
    teacher = teacher_of(file.path.parent, manifest, given) if needs_teacher else None
    return Located(family_of(Teacher(TeacherSettings.parse(own))), None, manifest, teacher)


def _base_of(
    model: str | Path, folder: Path, manifest: dict[str, Any], given: dict[str, Any]
) -> TeacherSettings:
    if teacher := teacher_of(folder, manifest, given):
        return teacher
    raise ToolkitError(f"{model} does not name its base model; give it with --base or base=.")


def _names_of(file: SingleFile) -> list[str]:
    """The most telling first."""
    path, titles = file.path, [file.header[x] for x in TITLE_FIELDS if x in file.header]
    repositories = [part.rpartition("--")[2] for part in path.parts if part.startswith("models--")]
    folder = [path.absolute().parent.name] * (path.name in USUAL_NAMES and not repositories)
    return [*folder, path.stem, *titles, *repositories]


def _folder_sampling(student: Located) -> Located:
    """A pipeline's scheduler tells. Its name counts only where that is an ordinary one."""
    source = student.family.source
    scheduler, name = source.load("scheduler"), Path(source.name).name
    if source.has_flow_map_scheduler or STUDENT_KEY in scheduler.config:
        manifest = {"sampling": scheduler.config.get(STUDENT_KEY, {})} | student.manifest
        return replace(student, manifest=manifest, has_scheduler=True)
    is_few_step = isinstance(scheduler, LCMScheduler | TCDScheduler) or is_turbo(scheduler)
    if not is_few_step or (student.family.has_guidance_input and is_turbo(scheduler)):
        return _with_sampling(
            student, [name], trusts_names=bool(source.repo_id or steps_in([name]))
        )
    samplers = (x for x, (kind, _) in SAMPLERS.items() if kind == type(scheduler).__name__)
    sampling = steps_in([name]) | {"sampler": next(samplers, None)}
    return replace(student, manifest={"sampling": sampling}, has_scheduler=True)


def _with_sampling(
    student: Located, names: list[str], is_fine_tune: bool = False, trusts_names: bool = True
) -> Located:
    """Settle how someone else's model is sampled, and say so."""
    family, name = student.family, names[0]
    if student.manifest:
        return student
    if student.lora and is_fine_tune:
        say(f"{name} was trained as a style, so its base model's sampling stays.")
        assert student.teacher
        parts = student.teacher.model_dump(include={"teacher_config"})
        if getattr(family.source, "file", None):
            parts["vae"] = student.teacher.vae
        base = locate(student.teacher.teacher, parts)
        return replace(student, manifest=base.manifest, has_scheduler=base.has_scheduler)
    recipe = recipe_for(names) if trusts_names and family.has_single_files else None
    if not (recipe or student.lora or family.has_guidance_input):
        say(f"Nothing marks {name} as a few-step model, so it keeps diffusers' many steps.")
        return student
    title, sampling = recipe or ("", {"steps": 4} | steps_in(names))
    how = f"{plural(sampling['steps'], 'step')} of {sampling.get('sampler', 'lcm')}"
    reason = f"is {title} by its name" if recipe else "does not say how it is sampled"
    say(f"{name} {reason}; assuming {how}.")
    return replace(student, manifest={"sampling": sampling})
