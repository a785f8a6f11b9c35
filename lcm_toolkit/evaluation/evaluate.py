"""`lcm-toolkit evaluate`: a student against its teacher and the honest alternatives."""

import gc
import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from PIL import Image

from lcm_toolkit.console import progress, say
from lcm_toolkit.data.cache import Cache, cache_key
from lcm_toolkit.data.examples import Dataset
from lcm_toolkit.data.images import UnreadableImage, read_image, to_pixels
from lcm_toolkit.data.sources import built_in_prompts, read_dataset, read_prompts
from lcm_toolkit.diffusion.randomness import permutation
from lcm_toolkit.errors import ToolkitError
from lcm_toolkit.evaluation.baselines import (
    Baseline,
    Trial,
    student_baselines,
    teacher_baselines,
)
from lcm_toolkit.evaluation.card_scores import update_card
from lcm_toolkit.evaluation.intervals import Score, blocks_of, jackknife
from lcm_toolkit.evaluation.metrics import Dino, Features, Metric, load_metrics
from lcm_toolkit.evaluation.report import METRICS_FILE, REPORT_FILE, write_report
from lcm_toolkit.evaluation.results import Comparison, Role, Row
from lcm_toolkit.evaluation.sheets import COLUMNS, SHEET_FILE, save_sheet
from lcm_toolkit.families import Family, family_of
from lcm_toolkit.files import read_json, read_json_lines, visible_entries
from lcm_toolkit.inference.locating import Located, locate
from lcm_toolkit.loaders.marks import relocated
from lcm_toolkit.models.teacher import Teacher
from lcm_toolkit.runtime.precision import default_device, device_name
from lcm_toolkit.settings import EvaluateSettings, recorded_settings

# Part of the cache's keys: raise it whenever a metric would give other features.
FEATURES_VERSION = 2
# What each metric saw in one set of images.
type Evidence = dict[Metric, Features]
type Batch = tuple[torch.Tensor, Sequence[str]]


def evaluate(model: str | Path, **settings: Any) -> Comparison:
    """Score a student at 1, 2 and 4 steps, write the report, and return its scores.

    The keywords are the flags of `lcm-toolkit evaluate`, with underscores.
    """
    return run_evaluation(EvaluateSettings.parse({"model": model, **settings}))


def run_evaluation(settings: EvaluateSettings) -> Comparison:
    check_report_folder(settings.output, settings.model)
    comparison = Evaluation(settings).run()
    publish(comparison, settings.output, Path(settings.model).expanduser())
    return comparison


def check_report_folder(folder: Path, model: str | Path, also_ours: Sequence[str] = ()) -> None:
    """An earlier report on the same student may be replaced; nothing else may."""
    names = {entry.name for entry in visible_entries(folder)} - set(also_ours)
    earlier = read_json(folder / METRICS_FILE) if METRICS_FILE in names else {}
    is_report = isinstance(earlier, dict) and "verdict" in earlier
    if folder.is_file() or names - (
        {METRICS_FILE, REPORT_FILE, SHEET_FILE} if is_report else set()
    ):
        raise ToolkitError(f"{folder} holds other work; choose a new or empty folder.")
    if earlier.get("student_id") not in (None, _student_id(model, folder)):
        raise ToolkitError(
            f"{folder} holds another student's report; choose a new or empty folder."
        )


def _student_id(model: str | Path, report: Path) -> str:
    """The same after a student and its report have moved together."""
    place = Path(model)
    is_near = place.is_absolute() and place.anchor == report.anchor
    return cache_key(str(place.resolve().relative_to(report, walk_up=True) if is_near else model))


def publish(comparison: Comparison, folder: Path, student_folder: Path) -> None:
    log = read_json_lines(student_folder / "metrics.jsonl")
    report = write_report(folder, comparison, log)
    save_sheet(comparison, folder / SHEET_FILE)
    print(comparison.as_markdown())
    if update_card(student_folder / "README.md", comparison):
        say(f"Updated the scores in {student_folder / 'README.md'}.")
    say(f"Images: {folder / SHEET_FILE}\nReport:   {report}")


class Evaluation:
    def __init__(self, settings: EvaluateSettings) -> None:
        self.settings, self.device = settings, default_device()
        self.student = locate(
            settings.model, settings.teacher_parts(settings.teacher), needs_teacher=True
        )
        family, teacher = self.student.family, self.student.teacher
        if teacher is None and not family.needs_flow_map_scheduler:
            raise ToolkitError(f"{settings.model} does not name its teacher; give --teacher.")
        self.teacher = teacher and family_of(Teacher(teacher))
        if self.teacher and (
            self.teacher.is_few_step
            or (self.teacher.reads_text, self.teacher.classes)
            != (family.reads_text, family.classes)
        ):
            raise ToolkitError(
                f"{self.teacher.source.name} cannot be the teacher of {settings.model}."
            )
        base = (
            teacher.model_dump(include={"teacher", "teacher_config", "clip_skip"})
            if teacher
            else {}
        )
        self.others = {name: locate(name, base) for name in settings.compare}
        self.real_source = settings.real or (None if teacher else self._training_data())
        self.real = read_dataset(self.real_source, reads_text=False) if self.real_source else None

        trained = self.student.manifest.get("sampling", {})
        guidance = settings.guidance or trained.get("guidance_scale", family.guidance_scale)
        self.guidance = guidance if family.takes_prompts else 1.0
        resolution = trained.get("resolution", (self.teacher or family).native_resolution)
        negative_prompt = teacher.negative_prompt if teacher else ""
        self.trial = Trial(
            self._prompts(), settings.samples, resolution, settings.seed, negative_prompt
        )
        self.cache = Cache(settings.cache_dir)
        self.trained_on_dino = self.student.manifest.get("method") == "add"
        adds_resnet = self.trained_on_dino and "metrics" not in settings.model_fields_set
        self.metrics, self.missing = load_metrics(
            settings.metrics + ["resnet"] * adds_resnet,
            settings.clip_model,
            family.reads_text,
            self.device,
        )

    def _training_data(self) -> str:
        if not (stored := recorded_settings(self.student.family.source.folder)):
            raise ToolkitError(
                f"{self.settings.model} has no teacher to compare with; give --real."
            )
        return relocated(stored["data"], stored["output"], self.student.family.source.folder)

    def _prompts(self) -> list[str]:
        """Few enough for each to come up at least twice, which diversity needs."""
        family = self.teacher or self.student.family
        if not family.takes_prompts:
            return [""]
        given = self.settings.prompts or family.classes
        given = given or [example.text() for example in built_in_prompts(family.source).held_out]
        prompts = given if isinstance(given, list) else read_prompts(given)
        if family.classes:
            family.prompt_encoder(self.device, torch.float32)(
                prompts, False
            )  # refuses unknown classes
        count = self.settings.samples // 2
        if len(prompts) <= count:
            return prompts
        return [prompts[i] for i in permutation(len(prompts), self.settings.seed, 0)[:count]]

    def run(self) -> Comparison:
        real = self._extract(self._real_batches(self.real), "Real images") if self.real else None
        scheduler, students = self._sample_student(self.student, "Student", "student")
        for name, other in self.others.items():
            students += self._sample_student(other, Path(name).name, "other")[1]
        reference, teachers = (
            self._sample_teacher(self.teacher, scheduler) if self.teacher else ({}, [])
        )
        for row, features in teachers + students:
            row.record(self._score(features, real or reference))
        rows = [row for row, _ in teachers + students]
        family, noise_floor = self.student.family, {} if real else rows[0].scores
        if real and teachers:
            noise_floor = {k: x.value for k, x in self._score(teachers[0][1], reference).items()}
        stock_call = (
            {"guidance_scale": self.guidance}
            if family.has_guidance_input
            else family.unguided(self.guidance)
        )
        return Comparison(
            rows,
            prompts=[self.trial.prompt(i) for i in range(len(rows[0].images))],
            samples=self.trial.samples,
            reference="real images" if real else "other samples of the teacher",
            timing=f"one image from prompt to image, on {device_name(self.device)}",
            guidance_scale=stock_call.get("guidance_scale") if family.reads_text else None,
            noise_floor=noise_floor,
            missing=self.missing,
            student_id=_student_id(self.settings.model, self.settings.output),
            trained_on_dino=self.trained_on_dino and any(isinstance(x, Dino) for x in self.metrics),
        )

    def _sample_student(
        self, student: Located, name: str, role: Role
    ) -> tuple[Any, list[tuple[Row, Evidence]]]:
        guidance = self.guidance if role == "student" else None
        baselines = student_baselines(student, name, role, guidance, self.device)
        results = [(c.row, self._extract(self._batches(c), c.row.label)) for c in baselines]
        self._show_and_time(baselines)
        return baselines[0].scheduler, results

    def _sample_teacher(
        self, teacher: Family, scheduler: Any
    ) -> tuple[Evidence, list[tuple[Row, Evidence]]]:
        gc.collect()  # the students' pipelines make room
        baselines = teacher_baselines(
            teacher, scheduler, self.guidance, self.settings.teacher_steps, self.device
        )
        reference = self._cached(teacher, baselines[0], as_reference=True)
        results = [(c.row, self._cached(teacher, c, as_reference=False)) for c in baselines]
        self._show_and_time(baselines)
        return reference, results

    def _show_and_time(self, baselines: list[Baseline]) -> None:
        for baseline in baselines:
            baseline.show_and_time(self.trial, min(COLUMNS, self.trial.samples))

    def _cached(self, teacher: Family, baseline: Baseline, as_reference: bool) -> Evidence:
        weights = teacher.source.fingerprint(
            teacher.component, *teacher.image_components, *teacher.text_components
        )
        recipe = [FEATURES_VERSION, weights, baseline.recipe(), vars(self.trial), as_reference]
        keys = {metric: cache_key("features", recipe, metric.weights) for metric in self.metrics}
        if any(key not in self.cache for key in keys.values()):
            label = "Reference" if as_reference else baseline.row.label
            for metric, features in self._extract(
                self._batches(baseline, as_reference), label
            ).items():
                self.cache[keys[metric]] = features
        return {metric: self.cache[key] for metric, key in keys.items()}

    def _batches(self, baseline: Baseline, as_reference: bool = False) -> Iterator[Batch]:
        for numbers in self.trial.batches():
            images: list[Image.Image] = baseline.generate(self.trial, numbers, as_reference)
            pixels = torch.stack([to_pixels(image.convert("RGB")) for image in images])
            yield pixels, [self.trial.prompt(number) for number in numbers]

    def _real_batches(self, dataset: Dataset) -> Iterator[Batch]:
        def readable() -> Iterator[torch.Tensor]:
            for image in filter(None, (x.image for x in dataset.shuffled(self.settings.seed))):
                try:
                    yield read_image(image, self.trial.resolution)[0]
                except UnreadableImage as reason:
                    say(f"Skipped {image} ({reason}).")

        images, count = readable(), 0
        for numbers in self.trial.batches():
            if batch := list(itertools.islice(images, len(numbers))):
                count += len(batch)
                yield torch.stack(batch), [""] * len(batch)
        if count < self.trial.samples:
            raise ToolkitError(
                f"{self.real_source} holds {count} readable images; lower --samples "
                "to that, so that the noise floor applies."
            )

    @torch.no_grad()
    def _extract(self, batches: Iterator[Batch], label: str) -> Evidence:
        """Images pass through one batch at a time; only their features are kept."""
        parts: dict[Metric, list[Features]] = {metric: [] for metric in self.metrics}
        with progress(label, self.trial.samples, unit="image", leave=False) as bar:
            for pixels, prompts in batches:
                images = pixels.to(self.device) / 2 + 0.5
                for metric, found in parts.items():
                    features = metric.features(images, prompts)
                    found.append({name: x.to("cpu", copy=True) for name, x in features.items()})
                bar.update(len(pixels))
        return {
            metric: {name: torch.cat([part[name] for part in found]) for name in found[0]}
            for metric, found in parts.items()
        }

    def _score(self, samples: Evidence, reference: Evidence) -> dict[str, Score]:
        count, period = self.trial.samples, len(self.trial.prompts)
        prompts = torch.arange(count) % period

        def scores(kept: torch.Tensor) -> dict[str, float]:
            found: dict[str, float] = {}
            for metric in self.metrics:
                own, wanted = (
                    {k: x[kept] for k, x in y[metric].items()} for y in (samples, reference)
                )
                found |= metric.scores(own, wanted, len(prompts[kept].unique()))
            return found

        return jackknife(scores, blocks_of(count, period))
