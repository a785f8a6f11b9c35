"""The model card."""

from pathlib import Path

from huggingface_hub import ModelCardData
from jinja2 import Environment, PackageLoader, StrictUndefined

from lcm_toolkit.evaluation.card_scores import scores_section
from lcm_toolkit.evaluation.results import Comparison, markdown_text
from lcm_toolkit.evaluation.sheets import SHEET_FILE
from lcm_toolkit.export.student import Student
from lcm_toolkit.files import write_text
from lcm_toolkit.inference.manifest import card_metadata
from lcm_toolkit.models.source import LORA_FILE

# Stands for the model in the card's code, until an upload gives it a name.
OWN_NAME = "path/to/this/model"
SHOWN_SETTINGS = {
    *("batch_size", "learning_rate", "learning_rate_decay", "resolution", "guidance"),
    *("lora_rank", "lora_alpha", "skip_steps", "ema_decay", "loss", "seed", "mixed_precision"),
    *("timesteps", "critic_learning_rate", "critic_steps", "adversarial_weight", "weighting"),
    *("distillation_weight", "distil_in", "discriminator_size", "finish_share"),
    *("path", "time_sampler", "end_time", "solver", "distance", "grid_size", "jump_share"),
}


def write_card(
    student: Student, folder: Path, as_lora: bool, comparison: Comparison | None
) -> None:
    family, settings, source = student.family, student.settings, student.family.source
    # A single file borrows its configs from a model that is not its base.
    is_file = bool(settings.teacher) and Path(settings.teacher).is_file()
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
            *(["flow-map"] if student.has_flow_scheduler else ["lcm", "distillation"]),
            "lcm_toolkit",
            *(["lora"] if as_lora else []),
        ],
        **licence,
    )
    templates = Environment(
        loader=PackageLoader(__package__, "."),
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters["text"] = markdown_text
    card = templates.get_template("card.md.jinja").render(
        header=header.to_yaml(),
        student=student,
        family=family,
        as_lora=as_lora,
        lora_file=LORA_FILE,
        teacher=settings.preset or repo_id or Path(settings.teacher).name,
        teacher_argument=repr(repo_id or "path/to/teacher"),
        repo=repr(OWN_NAME),
        # A backtick in a class's name must not end the card's code block.
        prompt=repr(family.classes[0]).replace("`", r"\x60")
        if family.classes
        else '"a lighthouse at dawn"' * family.reads_text,
        single_file=is_file,
        style=settings.style_lora and Path(settings.style_lora).name,
        licence=licence.get("license_name", licence.get("license")),
        settings=settings.model_dump(include=SHOWN_SETTINGS, exclude_none=True),
        comparison=comparison,
        scores=scores_section(comparison),
        samples_file=SHEET_FILE,
    )
    write_text(folder / "README.md", card)
