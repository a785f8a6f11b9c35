"""Input past a limit gets a quick refusal that states the limit."""

import re

import pytest
from support import flags, refusal

from lcm_toolkit import ToolkitError, train
from lcm_toolkit.cli import VERBS
from lcm_toolkit.config import read_config
from lcm_toolkit.methods import METHODS

ALL_SETTINGS = [
    *(x.Settings for x in METHODS.values()),
    *(verb.settings for verb in VERBS.values()),
]


def numbers_in(schema):
    if schema.get("type") in ("integer", "number") and "enum" not in schema:
        yield schema
    for part in [*schema.get("anyOf", []), *filter(None, [schema.get("items")])]:
        yield from numbers_in(part)


@pytest.mark.parametrize("settings", ALL_SETTINGS, ids=lambda kind: kind.__name__)
def test_every_number_is_bounded_both_ways(settings):
    for name, field in settings.model_json_schema()["properties"].items():
        for number in numbers_in(field):
            assert number.keys() & {"maximum", "exclusiveMaximum"}, name
            assert number.keys() & {"minimum", "exclusiveMinimum"}, name


@pytest.mark.parametrize(
    ("verb", "name", "value", "limit"),
    [
        ("train", "batch_size", 10**9, 65536),
        ("train", "max_minutes", 1e308, 10**6),
        ("train", "max_steps", 10**400, 10**9),
        ("train", "resolution", 100_000, 8192),
        ("generate", "count", 10**12, 100_000),
        ("generate", "resolution", 100_000, 8192),
    ],
    ids=lambda value: str(value)[:12],
)
def test_the_refusal_states_the_limit(quick, tmp_path, verb, name, value, limit):
    if verb == "train":
        message = refusal("train", "lcm-lora", *flags(quick(tmp_path / "a", **{name: value})))
    else:
        message = refusal("generate", "bundled", *flags({"output": tmp_path / "a", name: value}))
    assert re.search(rf"--{name.replace('_', '-')} cannot be .* {limit}\.$", message)
    assert len(message) < 300 and not (tmp_path / "a").exists()


@pytest.mark.parametrize(
    "text", ["seed: " + "[" * 5000 + "]" * 5000, "- " * 5000, "a: " + "{a: " * 5000], ids=len
)
def test_deep_yaml_is_refused(tmp_path, text):
    (tmp_path / "a.yaml").write_text(text)
    with pytest.raises(ToolkitError, match="nested over 2 deep"):
        read_config(tmp_path / "a.yaml")


def test_yaml_aliases_cannot_swell_a_message(quick, tmp_path):
    names = ["report_to", "style_lora", "style_weight", "seed", "huber_c", "max_samples", "vae"]
    lines = [f"{x}: &a{n + 1} [{', '.join([f'*a{n}'] * 99)}]" for n, x in enumerate(names)]
    (tmp_path / "a.yaml").write_text("\n".join(["init: &a0 [x]", *lines]))
    with pytest.raises(ToolkitError, match="line 2 must give one setting") as refused:
        train("lcm-lora", tmp_path / "a.yaml", **quick(tmp_path / "run"))
    assert len(str(refused.value)) < 400


def test_too_many_steps_for_a_student_names_the_flag(quick_for, students, tmp_path):
    paper = train("dmd2", **quick_for("dmd2", tmp_path / "run", timesteps="paper", max_steps=1))
    for student, steps, limit in ((paper, 8, 4), (students("lcm", "sd"), 51, 50)):
        message = refusal(
            "generate", student, "--prompt", "a", "--steps", steps, "--output", tmp_path
        )
        assert message == f"error: --steps must be 1 to {limit} for this student."
