"""The model card."""

import re
from collections import defaultdict
from difflib import SequenceMatcher
from pathlib import Path
from typing import Any

from huggingface_hub import ModelCardData
from jinja2 import Environment, PackageLoader, StrictUndefined

from lcm_toolkit.evaluation.card_scores import scores_in, scores_section, with_scores
from lcm_toolkit.evaluation.results import Comparison, markdown_text
from lcm_toolkit.evaluation.sheets import SHEET_FILE
from lcm_toolkit.export.student import Student
from lcm_toolkit.export.workflow import WORKFLOW_FILE
from lcm_toolkit.inference.manifest import card_metadata
from lcm_toolkit.loaders.source import LORA_FILE
from lcm_toolkit.pipelines.scheduling_few_step import even_steps, flow_student_options

CARD_FILE = "README.md"
PROMPT = '"a lighthouse at dawn"'
# Stands for the model in the card's code, until an upload gives it a name.
OWN_NAME = "path/to/this/model"
SHOWN_SETTINGS = {
    *("quantize", "max_sequence_length"),
    *("batch_size", "learning_rate", "learning_rate_decay", "resolution", "guidance"),
    *("lora_rank", "lora_alpha", "skip_steps", "ema_decay", "loss", "seed", "mixed_precision"),
    *("timesteps", "critic_learning_rate", "critic_steps", "adversarial_weight", "weighting"),
    *("distillation_weight", "distil_in", "discriminator_size", "finish_share"),
    *(
        "clip_skip",
        "path",
        "time_sampler",
        "end_time",
        "solver",
        "distance",
        "grid_size",
        "jump_share",
    ),
}


def _keywords(values: dict[str, Any]) -> list[str]:
    return [f"{name}={value}" for name, value in values.items()]


def _stock_call(student: Student, as_lora: bool) -> dict[str, Any]:
    """The arguments with which a stock pipeline samples it."""
    steps, scale = student.method.sampling_steps, student.sampling()["guidance_scale"]
    call = {"num_inference_steps": steps}
    call |= even_steps(student.method.spec.schedule.scheduler, steps)
    call |= student.settings.model_dump(include={"max_sequence_length"}, exclude_none=True)
    if student.has_guidance_input and not as_lora:
        return call | {"guidance_scale": scale}
    return call | student.family.unguided(scale)


def card_text(student: Student, as_lora: bool, comparison: Comparison | None) -> str:
    family, settings, source = student.family, student.settings, student.family.source
    # A single file may borrow its configs from a model that is not its base.
    is_file = bool(getattr(source, "file", None))
    has_card = settings.teacher and not is_file
    repo_id, inherited = (source.repo_id, card_metadata(source.folder)) if has_card else (None, {})
    licence = {
        k: inherited[k] for k in ("license", "license_name", "license_link") if k in inherited
    }
    header = ModelCardData(
        base_model=repo_id,
        library_name="diffusers",
        pipeline_tag="text-to-image" if family.reads_text else "unconditional-image-generation",
        tags=[
            *(["flow-map"] if student.needs_custom_code else ["lcm", "distillation"]),
            "lcm_toolkit",
            *(["lora"] if as_lora else []),
        ],
        **licence,
    )
    templates = Environment(
        loader=PackageLoader("lcm_toolkit", "."),
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters["text"] = markdown_text
    shown = settings.model_dump(include=SHOWN_SETTINGS) | dict(student.outcome.settings)
    call = _stock_call(student, as_lora)
    # On a base model, the custom pipeline cannot know these of a LoRA.
    unknown = (
        {"max_sequence_length", *["guidance_scale"] * family.reads_guidance} if as_lora else ()
    )
    custom = _keywords({name: value for name, value in call.items() if name in unknown})
    teacher_noise = family.schedule.scheduler.config if as_lora else {}
    return templates.get_template(family.card_template).render(
        header=header.to_yaml(),
        student=student,
        sampling=student.sampling(),
        family=family,
        as_lora=as_lora,
        lora_file=LORA_FILE,
        teacher=repo_id or Path(settings.teacher).name if settings.teacher else source.name,
        teacher_argument=repr(repo_id or "path/to/teacher"),
        repo=repr(OWN_NAME),
        # A backtick in a class's name must not end the card's code block.
        prompt=repr(family.classes[0]).replace("`", r"\x60")
        if family.classes
        else PROMPT * family.reads_text,
        call=", ".join([f"prompt={PROMPT}", *_keywords(call)]),
        scheduler_options=", ".join(_keywords(flow_student_options(teacher_noise))),
        again="Leave that argument as it is above."
        if family.usual_text_length
        else "A `guidance_scale` above 1 guides a second time.",
        custom_options="".join(f", {keyword}" for keyword in custom),
        single_file=is_file,
        workflow_file=WORKFLOW_FILE,
        skipped_layers=getattr(source, "skipped_layers", 0),
        styles=[
            (_shown_name(x), weight)
            for x, weight in zip(settings.style_lora, settings.style_weights, strict=True)
        ],
        start=settings.init and _shown_name(settings.init),
        vae=settings.vae and _shown_name(settings.vae),
        licence=licence.get("license_name", licence.get("license")),
        settings={name: value for name, value in shown.items() if value is not None},
        comparison=comparison,
        scores=scores_section(comparison),
        samples_file=SHEET_FILE,
    )


def _shown_name(location: str) -> str:
    return Path(location).name if Path(location).is_absolute() else location


def with_name(card: str, repo_id: str) -> str:
    """The card with code that loads `repo_id`."""
    named = re.search(r"`lcm_toolkit\.load\(('[^']+')\)`", card)
    return card.replace(named[1] if named else repr(OWN_NAME), repr(repo_id))


def with_edits(card: str, earlier: list[str], edited: str) -> str:
    """A new `card`, with the changes that its owner made to the nearest of the `earlier` ones."""
    ours, theirs, *bases = (
        with_scores(x, scores_section(None)).splitlines() for x in (card, edited, *earlier)
    )
    base = max(
        bases or [[]], key=lambda x: SequenceMatcher(None, x, theirs, autojunk=False).ratio()
    )
    edits, updates = (_changes(base, lines) for lines in (theirs, ours))
    added: dict[int, list[str]] = defaultdict(list)
    removed: set[int] = set()
    for start, stop, lines in dict.fromkeys([*updates, *edits]):
        added[start] += lines
        removed.update(range(start, stop))
    kept = (
        [] if number in removed else base[number : number + 1] for number in range(len(base) + 1)
    )
    merged = "".join(
        f"{line}\n" for number, old in enumerate(kept) for line in (*added[number], *old)
    )
    return with_scores(merged, scores_in(card))


def _changes(base: list[str], lines: list[str]) -> list[tuple[int, int, tuple[str, ...]]]:
    """Each range of `base` that was replaced, and by what."""
    opcodes = SequenceMatcher(None, base, lines, autojunk=False).get_opcodes()
    return [(i, j, tuple(lines[k:m])) for tag, i, j, k, m in opcodes if tag != "equal"]
