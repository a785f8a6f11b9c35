"""The flow transformer families, against their stock pipelines."""

import re
from importlib.util import find_spec
from types import SimpleNamespace

import diffusers
import pytest
import torch
from diffusers import DiffusionPipeline
from safetensors.torch import load_file
from support import REAL_ARCHITECTURES, build, export, generated, last_checkpoint, seeded
from tiny_transformers import BUILDERS, tiny_pipeline
from torch.nn import functional

from lcm_toolkit import ToolkitError, evaluate, load, train
from lcm_toolkit.families import family_of
from lcm_toolkit.files import read_json_lines
from lcm_toolkit.loaders.source import LORA_FILE, ModelSource
from lcm_toolkit.methods import training_settings
from lcm_toolkit.models.autoencoder import Autoencoder
from lcm_toolkit.models.lora import factors_of, with_adapters
from lcm_toolkit.training.plan import Plan

UNEVEN, FAMILIES = ["a", "a tall tree at night"], list(BUILDERS)


@pytest.fixture(scope="module")
def settings(quick_for, tmp_path_factory):
    root = tmp_path_factory.mktemp("transformers")

    def of(family, method, output, **changes):
        if not (root / family).exists():
            tiny_pipeline(family).save_pretrained(root / family)
        usual = {"teacher": root / family, "resolution": 16, "batch_size": 2, "max_steps": 2}
        return quick_for(method, output, **usual | changes)

    return of


def sampled(denoiser, encoder, times, side=16):
    """Pictures, from the noise that a stock pipeline takes from the same seed."""
    generator, family = seeded(), denoiser.family
    (channels, rows, columns), patch = family.latent_shape(side), family.latent_patch
    shape = (2, channels, rows, columns)
    if family.name in ("flux", "qwen-image"):  # theirs is drawn before it is packed
        shape = (2, channels // 4, 2 * rows, 2 * columns)
    noises = [functional.pixel_unshuffle(torch.randn(shape, generator=generator), shape[2] // rows)]
    for _ in times:  # with packed latents, later noises are drawn as rows of tokens
        noise = torch.randn(noises[0].shape, generator=generator)
        noises.append(noise.view(2, rows, columns, -1).permute(0, 3, 1, 2) if patch > 1 else noise)
    grid = denoiser.schedule.points(times)
    latents = denoiser.sample(torch.stack(noises), encoder.condition(UNEVEN), grid)
    return (Autoencoder(family, encoder.device).decode(latents) / 2 + 0.5).clamp(0, 1)


@pytest.mark.parametrize("family", [*FAMILIES, "sd3-without-t5"])
def test_the_guided_teacher_is_the_stock_pipelines(settings, tmp_path, family):
    given = settings(family, "lcm-lora", tmp_path)
    (method, encoder), stock = build("lcm-lora", **given), load(given["teacher"])
    assert type(stock).plain_class.__module__.startswith("diffusers.")
    for side, steps in ((16, 3), (24, 2)):
        times = method.family.teacher_times(steps, side)
        call = {"prompt": list(UNEVEN), "num_inference_steps": steps, "height": side, "width": side}
        if family == "qwen-image":  # which is unguided without one
            call["negative_prompt"] = ["", ""]
        expected = generated(stock, **call)
        found = sampled(method.networks.teacher, encoder, times, side)
        torch.testing.assert_close(found, expected, atol=1e-5, rtol=0)


def test_qwens_latents_are_its_pipelines(settings, tmp_path):
    teacher = settings("qwen-image", "lcm-lora", tmp_path)["teacher"]
    pixels, family = torch.randn(2, 3, 16, 24, generator=seeded()), family_of(ModelSource(teacher))
    stock = diffusers.QwenImageEditPipeline
    parts = SimpleNamespace(vae=family.source.load("vae"), latent_channels=4)
    expected = stock._encode_vae_image(parts, pixels[:, :, None], None)[:, :, 0]
    found = Autoencoder(family, torch.device("cpu")).encode(pixels)[0]
    torch.testing.assert_close(functional.pixel_shuffle(found, 2), expected, atol=1e-5, rtol=1e-5)


def test_kleins_latents_are_its_pipelines(settings, tmp_path):
    teacher = settings("flux2-klein", "lcm-lora", tmp_path)["teacher"]
    pixels, family = torch.randn(2, 3, 16, 24, generator=seeded()), family_of(ModelSource(teacher))
    expected = DiffusionPipeline.from_pretrained(teacher)._encode_vae_image(pixels, None)
    found = Autoencoder(family, torch.device("cpu")).encode(pixels)[0]
    torch.testing.assert_close(found, expected, atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize("family", FAMILIES)
def test_every_route_draws_the_trained_student(settings, tmp_path, family):
    given = settings(family, "lcm-lora", tmp_path / "run", learning_rate=0.1, lora_alpha=24)
    given["guidance"] = 6
    given["max_sequence_length"] = 16 if family != "qwen-image" else None
    run, (method, encoder) = train("lcm-lora", **given), build("lcm-lora", **given)
    student = method.networks.student
    untrained = sampled(student, encoder, student.schedule.sampling_times(4))
    for key, weight in last_checkpoint(run).items():
        method.networks.trainable[key].data.copy_(weight)
    expected = {n: sampled(student, encoder, student.schedule.sampling_times(n)) for n in (1, 3, 4)}
    assert (expected[4] - untrained).abs().max() > 0.01

    routes = {1: load(run), 3: load(export(run, tmp_path / "whole", "diffusers"))}
    for steps, pipe in routes.items():
        found = generated(pipe, prompt=list(UNEVEN), num_inference_steps=steps)
        torch.testing.assert_close(found, expected[steps], atol=1e-4, rtol=0)

    card = (run / "README.md").read_text().replace("path/to/teacher", str(given["teacher"]))
    card = card.replace("path/to/this/model", str(run)).replace(".images[0]", ".images")
    card = card.replace(
        '"a lighthouse at dawn"', f"{UNEVEN}, height=16, width=16, output_type='pt'"
    )
    names = {"torch": torch}
    stock, custom = re.findall(r"(?s)```python(.*?)```", card)
    for code in (stock, custom):
        exec(code.replace("image = ", "torch.manual_seed(0); image = "), names)
        torch.testing.assert_close(names["image"], expected[4], atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    "method",
    ["dmd2", "add", "scm", *(pytest.param(x, marks=pytest.mark.slow) for x in ("cd", "auto"))],
)
@pytest.mark.parametrize("family", FAMILIES)
def test_each_method_trains_every_adapter(settings, tmp_path, family, method):
    run = train(method, **settings(family, method, tmp_path, lora_rank=2, max_sequence_length=8))
    untouched = [k for k, x in load_file(run / LORA_FILE).items() if not x.any()]
    # What the last joint block gives the text may never be used.
    assert all(
        re.search(r"blocks\.1\.(attn\.(add_q_proj|to_add_out)|txt_mlp)", x) for x in untouched
    )


@pytest.mark.parametrize("family", ["sd3", "z-image", "flux", "qwen-image"])
def test_the_undistilled_row_is_sampled_as_the_student_is(settings, tmp_path, monkeypatch, family):
    monkeypatch.setattr("lcm_toolkit.evaluation.evaluate.COLUMNS", 1)
    changes = {"learning_rate": 1e-12, "max_sequence_length": 8, "guidance": 2.5}
    run = train("lcm-lora", **settings(family, "lcm-lora", tmp_path / "run", **changes))
    scored = evaluate(run, output=tmp_path / "report", samples=8, metrics=[], teacher_steps=2)
    scores = {(x.name, x.steps): x.scores["patch_distance"] for x in scored.rows}
    assert scores["Student", 4] == pytest.approx(scores["Undistilled", 4], rel=1e-3)


def test_klein_takes_no_negative_prompt(settings, tmp_path):
    with pytest.raises(ToolkitError, match="takes no --negative-prompt"):
        train("lcm-lora", **settings("flux2-klein", "lcm-lora", tmp_path, negative_prompt="dull"))


@pytest.mark.skipif(not REAL_ARCHITECTURES.is_dir(), reason="needs the real models' configs")
@pytest.mark.parametrize(
    "name", ["sd3.5-medium", "flux2-klein-base-4b", "z-image", "flux1-dev", "qwen-image"]
)
def test_diffusers_takes_every_key_of_a_full_width_lora(name):
    source = ModelSource(REAL_ARCHITECTURES / name)
    depths = {"num_layers": 2, "num_single_layers": 1, "n_layers": 1}
    config = {k: depths.get(k, x) for k, x in source.config("transformer").items()}
    source.config = lambda component: config
    family = family_of(source)
    adapted = with_adapters(family.skeleton, family.lora_targets, 2, 2)
    weights = {k: torch.ones(x.shape) for k, x in adapted.named_parameters() if x.requires_grad}
    tensors = family.pipeline_class().lora_state_dict(family.lora_tensors(factors_of(weights, 2)))
    stock = family.source.skeleton("transformer")
    stock.load_lora_adapter(tensors, adapter_name="default", low_cpu_mem_usage=True)
    found = {k: x.shape for k, x in stock.named_parameters() if ".lora_" in k}
    assert found == {k: x.shape for k, x in weights.items()}
    assert {x.scaling["default"] for x in stock.modules() if hasattr(x, "lora_A")} == {1}


@pytest.mark.skipif(not find_spec("torchao"), reason="needs the quantize extra")
@pytest.mark.parametrize(("family", "kind"), [*((x, "int8") for x in FAMILIES), ("sd3", "fp8")])
def test_an_8_bit_base_is_shared_and_learns_nearly_the_same(settings, tmp_path, family, kind):
    given = settings(family, "dmd2", tmp_path / "small", quantize=kind, gradient_checkpointing=True)
    networks = build("dmd2", **given)[0].networks
    bases = [
        {id(x) for x in denoiser.network.parameters() if type(x) is not torch.nn.Parameter}
        for denoiser in (networks.teacher, networks.student, networks.critic)
    ]
    assert bases[0] and bases[0] == bases[1] == bases[2]
    runs = (
        train("dmd2", **given),
        train("dmd2", **given | {"output": tmp_path / "whole", "quantize": None}),
    )
    small, whole = (read_json_lines(run / "metrics.jsonl")[0]["critic_loss"] for run in runs)
    assert small != whole and small == pytest.approx(whole, rel=0.02)


@pytest.mark.skipif(not REAL_ARCHITECTURES.is_dir(), reason="needs the real models' configs")
@pytest.mark.parametrize(("gigabytes", "kind"), [(24, "int8"), (80, None)])
def test_flux_takes_8_bits_only_where_it_must(tmp_path, gigabytes, kind):
    given = {"teacher": REAL_ARCHITECTURES / "flux1-dev", "output": tmp_path, "dry_run": True}
    plan = Plan(training_settings("lcm-lora", **given, device_memory=gigabytes))
    assert plan.settings.quantize == kind and not plan.estimate.misfit(plan.settings, plan.memory)


def test_no_method_takes_a_transformer_to_fp16(settings, tmp_path):
    given = settings("sd3", "scm", tmp_path, dry_run=True, device_memory=24)
    assert Plan(training_settings("scm", **given)).settings.mixed_precision == "bf16"
