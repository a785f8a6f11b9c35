"""How other people's few-step models are meant to be sampled. Their names are all that tells."""

import re
from collections.abc import Sequence
from typing import Any

type Sampling = dict[str, Any]

STEP_COUNT = re.compile(r"(?<!\d)([1-9]\d?) ?steps?\b")
# Each is a pattern for a name's words, a title, and the settings on its authors' model card.
# The first that matches counts.
RECIPES: list[tuple[str, str, Sampling]] = [
    (r"lightning.*\bx0\b", "SDXL-Lightning", {"sampler": "euler", "prediction_type": "sample"}),
    (r"(?=.*lightning).*(xl|\d ?step|lora)", "SDXL-Lightning", {"sampler": "euler"}),
    (r"hyper ?sd.*\bcfg", "Hyper-SD", {"sampler": "ddim", "true_cfg_scale": 5.0}),
    (r"hyper ?sd.*\b1 ?step.*lora", "Hyper-SD", {"sampler": "tcd", "eta": 1.0}),
    (r"hyper ?sd.*\b1 ?step", "Hyper-SD", {"first_timestep": 800}),
    (r"hyper ?sd", "Hyper-SD", {"sampler": "ddim"}),
    (r"\btcd\b", "TCD", {"sampler": "tcd"}),
    (r"dmd ?2.*\b1 ?step", "DMD2", {"first_timestep": 399}),
    (r"dmd ?2", "DMD2", {"original_inference_steps": 100}),
    (r"\blcm\b", "LCM", {}),
    (r"^sd ?(xl)? turbo\b", "Turbo", {"sampler": "euler-ancestral", "resolution": 512}),
    (r"(?=.*\bturbo\b).*xl", "Turbo", {"sampler": "euler-ancestral"}),
]
# kohya's trainer writes these, and it distils nothing.
FINE_TUNING_FIELDS = {"ss_tag_frequency", "ss_dataset_dirs", "ss_num_train_images"}
TITLE_FIELDS = ("modelspec.title", "ss_output_name")


def _words(name: str) -> str:
    return re.sub(r"[\W_]+", " ", re.sub(r"(?<=[a-z\d])(?=[A-Z])", " ", name)).lower()


def steps_in(names: Sequence[str]) -> Sampling:
    counts = (STEP_COUNT.search(_words(name)) for name in names)
    return next(({"steps": int(count[1])} for count in counts if count), {})


def recipe_for(names: Sequence[str]) -> tuple[str, Sampling] | None:
    """A title and settings, for the first of a model's names that is known."""
    for words in map(_words, names):
        for pattern, title, sampling in RECIPES:
            if re.search(pattern, words):
                return title, {"steps": 4} | sampling | steps_in(names)
    return None
