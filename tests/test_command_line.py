"""Flags, configs, defaults and refusals."""

import json
import re
import shutil
from importlib.metadata import version

import pytest
import torch
import yaml
from diffusers import UNet2DConditionModel
from PIL import Image
from support import ROOT, build, flags, python, refusal, seeded

import lcm_toolkit
from benchmarks.random_models import ARCHITECTURES
from lcm_toolkit.cli import main
from lcm_toolkit.diffusion.randomness import SeededStream, Stream
from lcm_toolkit.methods import training_settings
from lcm_toolkit.methods.micro_batch import MicroBatch
from lcm_toolkit.training.plan import Plan


@pytest.fixture(scope="module")
def configs(teachers, tmp_path_factory):
    """Full-size teachers that have configs and no weights."""
    root = tmp_path_factory.mktemp("configs")
    for name, tiny in (("sd15", "sd"), ("sdxl", "sdxl")):
        shutil.copytree(teachers[tiny], root / name, ignore=shutil.ignore_patterns("*.safetensors"))
        with torch.device("meta"):
            UNet2DConditionModel(**ARCHITECTURES[name]["unet"]).save_config(root / name / "unet")
        (root / name / "vae" / "config.json").write_text(
            '{"block_out_channels": [128, 256, 512, 512]}'
        )
    return root


def dry_run(capsys, *arguments):
    main(["train", *map(str, arguments), "--dry-run"])
    return yaml.safe_load(capsys.readouterr().out)


@pytest.mark.parametrize(
    ("teacher", "gigabytes", "answer", "teraflops"),
    [("sd15", 8, "# It fits.", 0.803), ("sdxl", 6, "does not fit the device's 6.0 GiB", 6.76)],
)
def test_a_dry_run_for_another_card(
    configs, capsys, tmp_path, teacher, gigabytes, answer, teraflops
):
    command = ["train", "lcm-lora", "--teacher", configs / teacher, "--output", tmp_path]
    command += ["--device-memory", gigabytes]
    main([*map(str, command), "--dry-run"])
    shown = capsys.readouterr().out
    assert answer in shown and yaml.safe_load(shown)["mixed_precision"] == "bf16"
    minutes, step = re.search(
        r"([\d.]+) (?:min|h) for 1,000 steps of ([\d.]+) TFLOP", shown
    ).groups()
    assert float(step) == pytest.approx(12 * 6 * teraflops, rel=0.01)
    assert float(minutes) == pytest.approx(9.6 if teacher == "sd15" else 1.4)
    assert "only for --dry-run" in refusal(*command)


@pytest.mark.parametrize(("teacher", "resolution"), [("sd15", 512), ("sdxl", 1024)])
def test_sd_sized_defaults_are_the_published_ones(configs, capsys, tmp_path, teacher, resolution):
    shared = {
        "skip_steps": 20,
        "loss": "huber",
        "huber_c": 0.001,
        "weight_decay": 0,
        "batch_size": 12,
    }
    shared |= {"resolution": resolution, "learning_rate_decay": "constant", "guidance_boost": 1}
    published = {
        "lcm-lora": {
            "learning_rate": 1e-4,
            "lora_rank": 64,
            "lora_alpha": 64,
            "guidance": [8.5],
            "ema_decay": 0,
        },
        "lcm": {"learning_rate": 1e-6, "lora_rank": 0, "guidance": [6, 16], "ema_decay": 0.95},
    }
    for method, values in published.items():
        shown = dry_run(
            capsys, method, "--teacher", configs / teacher, "--output", tmp_path / "run"
        )
        assert {name: shown[name] for name in shared | values} == shared | values
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("recipe", sorted(ROOT.glob("train/recipes/*.yaml")), ids=lambda p: p.stem)
def test_recipes_resolve_as_written(configs, class_folders, capsys, recipe):
    written = yaml.safe_load(recipe.read_text())
    local = {"teacher": configs / ("sdxl" if "sdxl" in recipe.stem else "sd15")}
    if "model" in written:
        local = {"data": class_folders, "vae": ("vae" in written and configs / "sd15") or None}
    shown = dry_run(capsys, written["method"], "--config", recipe, *flags(local))
    written = {name: value for name, value in written.items() if name not in local}
    assert {name: shown[name] for name in written} == written


def test_flags_override_a_config_as_people_write_it(teachers, capsys, tmp_path):
    config = tmp_path / "run.yml"
    lines = ["learning-rate: 3e-4", "guidance: 4", "mixed_precision: no", "seed: 1", "max_steps: 5"]
    lines += ["warmup_steps:\xa0010", "negative_prompt: 1984", "aspect_buckets: no", "init:"]
    config.write_bytes("\r\n".join([f"teacher: {teachers['sd']}", *lines]).encode("utf-8-sig"))
    shown = dry_run(capsys, "lcm-lora", "--config", config, "--seed", 2, "--max-minutes", 3)
    expected = {
        "learning_rate": 3e-4,
        "guidance": [4],
        "mixed_precision": "no",
        "seed": 2,
        "max_minutes": 3,
        "warmup_steps": 10,
        "negative_prompt": "1984",
        "aspect_buckets": False,
    }
    assert {name: shown[name] for name in expected} == expected
    assert "max_steps" not in shown


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("learning_rat: 1", "did you mean --learning-rate"),
        ("seed: [1", "not valid YAML"),
        ("- seed", "name: value"),
        ("keep_checkpoints: yes", "--keep-checkpoints cannot be yes"),
        ("seed: 1:30", "--seed cannot be 1:30"),
        ("seed: 1\nseed: 2", "line 2 sets seed a second time"),
        ("max_steps: 1\nmax-steps: 2", "line 2 sets max_steps a second time"),
        ("training:\n  seed: 1", "line 1 must give one setting a value"),
        ("method: lcm", "is for the method lcm"),
        ("learning_rate: 0,001", "--learning-rate cannot be 0,001"),
    ],
)
def test_a_faulty_config_names_its_fault(quick, tmp_path, text, message):
    (tmp_path / "run.yaml").write_text(text)
    with pytest.raises(lcm_toolkit.ToolkitError, match=message):
        lcm_toolkit.train(
            "lcm-lora", tmp_path / "run.yaml", **quick(tmp_path / "run", learning_rate=None)
        )


@pytest.mark.parametrize(
    ("method", "extra", "message"),
    [
        ("lcm", "--teacher /no/such/teacher", "There is no folder /no/such/teacher"),
        ("lcm", "--teacher {empty}", "no model_index.json"),
        ("lcm", "--teacher {student}", "already a few-step model"),
        ("lcm", "--data /no/such/data", "There is no file or folder"),
        ("lcm", "--data {empty}", "holds no images"),
        ("lcm", "--batch-size 0", "--batch-size cannot be 0"),
        ("lcm", "--learning-rate nan", "--learning-rate cannot be nan"),
        ("lcm", "--max-minutes -1", "--max-minutes cannot be -1"),
        ("lcm", "--resolution 20", "multiple of 8"),
        ("lcm", "--guidance 9 3", "lower end"),
        ("lcm", "--guidance 0.5", "--guidance cannot be 0.5"),
        ("lcm", "--skip-steps 1000", "--skip-steps must be below"),
        ("lcm", "--lora-alpha 4", "needs a LoRA"),
        ("lcm", "--report-to nowhere", "not an installed accelerate tracker"),
        ("lcm", "--teacher {pixel} --guidance 3", "unconditional"),
        ("lcm-lora", "--guidance 3 9", "one value"),
        ("lcm-lora", "--ema-decay 0.9", "keeps no average"),
        ("lcm-lora", "--attention xformers", "xformers attention cannot run here"),
        ("lcm-lara", "", "invalid choice"),
    ],
)
def test_impossible_requests_end_in_one_sentence(
    quick, teachers, students, tmp_path, method, extra, message
):
    if "xformers" in extra and torch.cuda.is_available():
        pytest.skip("xformers may run on this machine")
    places = {"empty": tmp_path, "pixel": teachers["pixel"], "student": students("lcm", "sd")}
    settings = quick(tmp_path / "run", **{"data": None} if "--data" in extra else {})
    arguments = [*flags(settings), *extra.format(**places).split()]
    assert message in refusal("train", method, *arguments)
    assert not (tmp_path / "run" / "run.json").exists()


def test_full_sdxl_on_24_gb_is_sent_to_lcm_lora(configs, quick, tmp_path, monkeypatch):
    monkeypatch.setattr("lcm_toolkit.training.plan.device_memory", lambda device: 24 * 2**30)
    settings = quick(tmp_path / "run", teacher=configs / "sdxl", mixed_precision="bf16")
    assert "lcm-lora" in refusal("train", "lcm", *flags(settings))
    recipe = ROOT / "train" / "recipes" / "sdxl_lora_24gb.yaml"
    fitting = Plan(training_settings("lcm-lora", recipe, **settings))
    assert fitting.estimate.peak(fitting.layout) < 0.85 * 24 * 2**30


@pytest.mark.parametrize(
    ("method", "teacher", "gibibytes"),
    [
        *(("lcm-lora", "sd15", 6), ("add", "sd15", 12), ("dmd2", "sd15", 12)),
        *(("lcm-lora", "sdxl", 12), ("add", "sdxl", 24), ("dmd2", "sdxl", 24)),
    ],
)
def test_loras_are_planned_within_common_cards(
    configs, quick_for, monkeypatch, method, teacher, gibibytes
):
    monkeypatch.setattr("lcm_toolkit.training.plan.device_memory", lambda _: gibibytes * 2**30)
    settings = quick_for(method, "run", teacher=configs / teacher, mixed_precision="bf16")
    plan = Plan(training_settings(method, **settings))
    assert plan.estimate.peak(plan.layout) < plan.memory


@pytest.mark.parametrize(
    ("method", "size", "has_bf16", "expected"),
    [
        ("flow", "large", True, "bf16"),
        ("flow", "large", False, "no"),
        ("flow", "medium", True, "bf16"),
        ("flow", "small", True, "no"),
        ("imm", "large", True, "no"),
    ],
)
def test_a_cpu_takes_bf16_where_it_is_faster_and_fine_enough(
    quick_for, monkeypatch, method, size, has_bf16, expected
):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_bf16": has_bf16})
    monkeypatch.setattr("lcm_toolkit.training.plan.size_of", lambda _: size)
    plan = Plan(training_settings(method, **quick_for(method, "run", "scratch")))
    assert plan.settings.mixed_precision == expected


def test_a_disk_that_cannot_hold_the_run_is_refused(quick, tmp_path, monkeypatch):
    monkeypatch.setattr("lcm_toolkit.training.plan.free_space", lambda path: 100_000)
    assert "choose another --output" in refusal("train", "lcm", *flags(quick(tmp_path)))


@pytest.mark.parametrize(
    ("method_name", "family"), [("lcm-lora", "sd"), ("lcm", "sdxl"), ("lcm", "pixel")]
)
def test_estimates_are_near_the_real_sizes(quick, students, tmp_path, method_name, family):
    config = students(method_name, family) / "config.yaml"
    settings = {"config": config, "output": tmp_path, "resolution": 128}
    footprint = Plan(training_settings(method_name, **settings)).estimate
    stored = sum(f.stat().st_size for f in config.parent.glob("checkpoints/*/*.safetensors"))
    assert footprint.checkpoint == pytest.approx(stored, rel=0.4)

    method, encoder = build(method_name, **settings)
    saved = {}

    def note(tensor):
        saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    clean = torch.zeros(1, *encoder.family.latent_shape(128))
    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        method.loss(
            MicroBatch(
                clean, encoder.condition(["a"]), SeededStream(0, Stream.TRAINING, [0], clean.device)
            )
        )
    assert 0.9 < footprint.activations / sum(saved.values()) < 1.6


def test_help_and_a_mistyped_flag_never_import_torch():
    script = """
import sys
from lcm_toolkit.cli import main
for arguments in (["train", "lcm", "--help"], ["train", "lcm", "--max-step", "3"]):
    try:
        main(arguments)
    except SystemExit as stop:
        print(stop.code)
print("torch" in sys.modules)
"""
    output = python("-c", script)
    assert "--skip-steps" in output
    assert output.endswith("did you mean --max-steps?\nFalse\n")


def test_the_version_is_the_installed_one(capsys):
    with pytest.raises(SystemExit):
        main(["--version"])
    assert capsys.readouterr().out == f"lcm-toolkit {version('lcm_toolkit')}\n"


def test_generate_saves_the_pipelines_pictures_and_keeps_earlier_ones(students, tmp_path):
    student = students("lcm-lora", "sd")
    command = [
        "generate",
        str(student),
        "--prompt",
        "../a <fox>",
        "--seed",
        "5",
        "--output",
        str(tmp_path),
    ]
    main(command)
    main([*command, "--steps", "1"])
    pipeline = lcm_toolkit.load(student)
    for name, steps in (("a-fox-seed5.png", 4), ("a-fox-seed5-2.png", 1)):
        expected = pipeline("../a <fox>", num_inference_steps=steps, generator=seeded(5)).images[0]
        assert Image.open(tmp_path / name).tobytes() == expected.tobytes()
    assert "--prompt is required" in refusal("generate", student, "--output", tmp_path)
    assert "divisible by 8" in refusal(*command, "--resolution", 12)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (
            lambda t: (t / "unet" / "diffusion_pytorch_model.safetensors").unlink(),
            "no weights for its unet",
        ),
        (
            lambda t: (t / "unet" / "diffusion_pytorch_model.safetensors").write_text("lfs"),
            "Cannot load the unet",
        ),
        (lambda t: shutil.rmtree(t / "tokenizer"), "no tokenizer folder"),
        (lambda t: next(t.glob("vae/*.safetensors")).unlink(), "no weights for its vae"),
        (
            lambda t: (t / "model_index.json").write_text(json.dumps({"_class_name": "Flux"})),
            "is a Flux",
        ),
    ],
)
def test_a_damaged_teacher_is_named(quick, teachers, tmp_path, damage, message):
    damage(shutil.copytree(teachers["sd"], tmp_path / "teacher"))
    settings = quick(tmp_path / "run", teacher=tmp_path / "teacher")
    assert message in refusal("train", "lcm-lora", *flags(settings))


@pytest.mark.parametrize(
    ("method", "expected"),
    [
        ("add", {"learning_rate": 5e-5, "critic_learning_rate": 2e-3, "distillation_weight": 2.5}),
        ("add", {"discriminator_size": 224, "distil_in": "pixels", "weighting": "nfsd"}),
        ("add", {"adversarial_weight": 1, "colour_jitter": 1, "one_step_share": 0.25}),
        ("dmd2", {"learning_rate": 5e-5, "critic_learning_rate": 5e-5, "max_grad_norm": 10}),
        ("dmd2", {"guidance": [8], "critic_steps": 5, "adversarial_weight": 5e-3, "lora_rank": 64}),
    ],
)
def test_large_adversarial_defaults_are_the_papers(quick_for, monkeypatch, method, expected):
    monkeypatch.setattr("lcm_toolkit.methods.base.size_of", lambda family: "large")
    given = {k: v for k, v in quick_for(method, "run").items() if k in ("teacher", "discriminator")}
    settings = Plan(training_settings(method, dry_run=True, **given)).settings
    assert settings.model_dump(include=set(expected)) == expected
