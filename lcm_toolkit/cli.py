"""The `lcm-toolkit` command. Its flags are the fields of the settings classes."""

import argparse
import io
import sys
import typing
from collections.abc import Sequence
from typing import Any, NamedTuple, NoReturn

lazy import diffusers
lazy import transformers

from lcm_toolkit import __version__
from lcm_toolkit.diffusers_flags import translate
from lcm_toolkit.errors import Interrupted, ToolkitError
from lcm_toolkit.methods import METHODS, training_settings
from lcm_toolkit.settings import (
    DemoSettings,
    EvaluateSettings,
    ExportSettings,
    GenerateSettings,
    PlaySettings,
    Settings,
    TrainSettings,
    flag,
)
lazy from lcm_toolkit.demo.playground import play
lazy from lcm_toolkit.demo.show import run_demo
lazy from lcm_toolkit.evaluation.evaluate import run_evaluation
lazy from lcm_toolkit.inference.generate import generate
lazy from lcm_toolkit.training.export import export
lazy from lcm_toolkit.training.run import run_training


class Verb(NamedTuple):
    summary: str
    settings: type[Settings]
    positional: str | None = None


VERBS = {
    "demo": Verb("distil the bundled teacher and compare the result", DemoSettings),
    "generate": Verb("generate images with a student", GenerateSettings, "model"),
    "evaluate": Verb(
        "score a student against its teacher and the alternatives", EvaluateSettings, "model"
    ),
    "play": Verb("try a student in the browser", PlaySettings, "model"),
    "export": Verb("export a run, or merge a LoRA into a checkpoint", ExportSettings, "model"),
}
# One might expect a second of these to add to the first.
SINGLE_INPUTS = ("data", "init", "prompts", "real")


class Once(argparse.Action):
    def __call__(self, parser: Any, namespace: Any, value: Any, option: Any = None) -> None:
        if vars(namespace).setdefault(self.dest, value) != value:
            parser.error(f"give {option} once: it takes one value, and a second would replace it")


class Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        super().__init__(allow_abbrev=False, argument_default=argparse.SUPPRESS, **options)

    def error(self, message: str) -> NoReturn:
        raise ToolkitError(f"{message[0].upper()}{message[1:]} (see {self.prog} --help).")

    def add_settings(self, settings: type[Settings], positional: str | None = None) -> None:
        self.set_defaults(settings=settings)
        for name, field in settings.model_fields.items():
            kinds = (field.annotation, *typing.get_args(field.annotation))
            options: dict[str, Any] = {"help": (field.description or "").replace("%", "%%")}
            if not field.is_required() and field.default not in (None, False, []):
                options["help"] += f" Default: {field.default}."
            if bool in kinds:
                options["action"] = argparse.BooleanOptionalAction
            elif typing.get_origin(field.annotation) is list:
                options |= {"nargs": "+", "action": "extend"}
            elif typing.get_origin(field.annotation) is typing.Literal:
                options["metavar"] = "|".join(typing.get_args(field.annotation))
            elif name in SINGLE_INPUTS:
                options["action"] = Once
            self.add_argument(name if name == positional else flag(name), **options)


def build_parser() -> Parser:
    parser = Parser(prog="lcm-toolkit", description="Distil Stable Diffusion into 1-4 steps.")
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    verbs = parser.add_subparsers(dest="verb", required=True)
    train = verbs.add_parser("train", help="distil a teacher into a student")
    methods = train.add_subparsers(dest="method", required=True)
    for name, method in METHODS.items():
        summary = (method.__doc__ or "").partition("\n")[0]
        command = methods.add_parser(name, help=summary, description=summary)
        command.add_argument("--config", help="YAML file of settings; flags override it.")
        command.add_settings(method.Settings)
    for name, verb in VERBS.items():
        verbs.add_parser(name, help=verb.summary).add_settings(verb.settings, verb.positional)
    return parser


def run(arguments: Sequence[str]) -> None:
    parser = build_parser()
    parsed, unknown = parser.parse_known_args(arguments)
    values = vars(parsed)
    verb, settings_class = values.pop("verb"), values.pop("settings")
    flags = [word.partition("=")[0] for word in unknown if word.startswith("--")]
    if flags and verb == "train" and all(word.count("-") == 2 and "_" in word for word in flags):
        values = translate(unknown) | values
    elif flags:
        raise ToolkitError(
            settings_class.unknown(next((x for x in flags if "_" not in x), flags[0]))
        )
    elif unknown:
        parser.error(f"unexpected argument {unknown[0]}")
    if verb == "train":
        settings: Settings = training_settings(values.pop("method"), **values)
    else:
        settings = settings_class.parse(values)
    _execute(settings)


def _execute(settings: Settings) -> None:
    for library in (diffusers, transformers):
        library.utils.logging.disable_progress_bar()
    match settings:
        case TrainSettings():
            run_training(settings)
        case DemoSettings():
            run_demo(settings)
        case GenerateSettings():
            generate(settings)
        case PlaySettings():
            play(settings)
        case EvaluateSettings():
            run_evaluation(settings)
        case ExportSettings():
            export(settings)


def main(arguments: Sequence[str] | None = None) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # as stderr does
    try:
        run(sys.argv[1:] if arguments is None else arguments)
    except Interrupted as stop:
        print(stop, file=sys.stderr)
        sys.exit(128 + stop.signal)
    except KeyboardInterrupt:
        sys.exit(130)
    except (ToolkitError, FloatingPointError, OSError) as error:
        sys.exit(f"error: {error}")
