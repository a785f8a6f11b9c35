"""`lcm-toolkit demo`: distil the bundled teacher, then compare. Nothing is downloaded."""

import shlex

from lcm_toolkit.console import say
from lcm_toolkit.evaluation.evaluate import Evaluation, check_report_folder, publish
from lcm_toolkit.settings import BUNDLED, DemoSettings, EvaluateSettings
from lcm_toolkit.training.run import train

STUDENT_FOLDER, SAMPLES = "student", 64
SHOWCASE = [
    "fox on blue",
    "strawberry on yellow",
    "cool face on purple",
    "penguin on orange",
    "sunflower on black",
    "hamburger on green",
    "frog on pink",
    "ghost on black",
]


def run_demo(settings: DemoSettings) -> None:
    check_report_folder(
        settings.output, settings.output / STUDENT_FOLDER, also_ours=[STUDENT_FOLDER]
    )
    say(
        "The bundled teacher is a very small Stable Diffusion that draws emoji in 25 steps.\n"
        f"Distilling it into a 1-4 step LoRA takes {settings.max_minutes:g} minutes.\n"
    )
    student = train(
        "lcm-lora",
        teacher=BUNDLED,
        output=settings.output / STUDENT_FOLDER,
        max_minutes=settings.max_minutes,
        cache_dir=settings.output / STUDENT_FOLDER / "cache",
    )
    scoring = {
        "prompts": SHOWCASE,
        "samples": SAMPLES,
        "metrics": [],
        "cache_dir": student / "cache",
    }
    request = EvaluateSettings.parse({"model": student, "output": settings.output, **scoring})
    publish(Evaluation(request).run(), settings.output, student)
    say(f'Try it live: pip install ".[play]", then lcm-toolkit play {shlex.quote(str(student))}')
