"""Other people's LoRA files: every layout, every variant, and how each is sampled."""

import json

import diffusers
import pytest
import torch
from safetensors.torch import save_file
from support import assert_same_image, build, generated, seeded

from lcm_toolkit import ToolkitError, load
from lcm_toolkit.families import family_of
from lcm_toolkit.inference.locating import locate
from lcm_toolkit.loaders.source import ModelSource
from lcm_toolkit.models.stored_lora import StoredLora
from lcm_toolkit.models.teacher import Teacher
from lcm_toolkit.settings import TeacherSettings

# A square layer, so that no mix-up of its axes could show as a wrong shape.
LINEAR = "down_blocks.0.attentions.0.transformer_blocks.0.attn1.to_q"
CONV = "down_blocks.1.resnets.0.conv1"  # (32, 16, 3, 3)
TEXT = "encoder.layers.0.self_attn.out_proj"
KOHYA = {path: "lora_unet_" + path.replace(".", "_") for path in (LINEAR, CONV)}


def randoms(*shapes):
    generator = seeded()
    return [0.3 * torch.randn(shape, generator=generator) for shape in shapes]


def saved(file, tensors, header=None):
    file.parent.mkdir(exist_ok=True)
    save_file({k: torch.as_tensor(x).clone() for k, x in tensors.items()}, file, header)
    return file


def plain(name, down="lora_down.weight", up="lora_up.weight", alpha=None):
    """With a scale of 1/2, this is `UPDATE`."""
    tensors = {f"{name}.{down}": DOWN, f"{name}.{up}": UP}
    return tensors | ({f"{name}.alpha": alpha} if alpha else {})


DOWN, UP = randoms((2, 16), (16, 2))
UPDATE = UP @ DOWN / 2


@pytest.fixture(scope="module")
def family(teachers):
    return family_of(ModelSource(teachers["sd"]))


@pytest.fixture(scope="module")
def weights(family):
    return family.source.load("unet").state_dict()


def variants(linear, conv):
    """Each one's layer, tensors and expected weight, at alpha 1 and rank 2."""
    a, b, c, d, m = randoms((2, 16), (16, 2), (2, 16), (16, 2), 16)
    adapted, lora = linear + b @ a / 2, {"lora_down.weight": a, "lora_up.weight": b}
    e, f, g, h, t, u = randoms((32, 2), (2, 144), (32, 2), (2, 144), (2, 2, 3, 3), (2, 2, 3, 3))
    small, large, p, q, r, s = randoms((4, 2), (8, 8, 3, 3), (8, 2), (2, 72), (2, 8), (2, 8))
    locon = conv + (e @ f).view_as(conv) / 2

    def tucker(core, up, down):
        return sum(
            up[i, :, None, None, None] * down[j, :, None, None] * core[i, j]
            for i in range(2)
            for j in range(2)
        )

    def kronecker(block):
        return torch.cat([torch.cat([x * block for x in row], 1) for row in small])

    hada = {"hada_w1_a": e, "hada_w1_b": f, "hada_w2_a": g, "hada_w2_b": h}
    cores = {"hada_w1_a": e.T, "hada_w1_b": a, "hada_w2_a": g.T, "hada_w2_b": c}
    return {
        "DoRA by input": (
            LINEAR,
            lora | {"dora_scale": m[None]},
            adapted * m / adapted.norm(dim=0),
        ),
        "DoRA by output": (
            LINEAR,
            lora | {"dora_scale": m[:, None]},
            adapted * (m / adapted.norm(dim=1))[:, None],
        ),
        "peft's DoRA": (
            CONV,
            {"lora_A.weight": f.view(2, 16, 3, 3), "lora_B.weight": e.view(32, 2, 1, 1)}
            | {"lora_magnitude_vector": g[:, 0].reshape(1, 32, 1, 1)},
            locon * (g[:, 0] / locon.flatten(1).norm(dim=1)).view(32, 1, 1, 1),
        ),
        "Tucker LoCon": (
            CONV,
            {"lora_down.weight": a.view(2, 16, 1, 1), "lora_up.weight": e.view(32, 2, 1, 1)}
            | {"lora_mid.weight": t},
            conv + tucker(t, e.T, a) / 2,
        ),
        "LoHa": (CONV, hada, conv + ((e @ f) * (g @ h)).view_as(conv) / 2),
        "Tucker LoHa": (
            CONV,
            cores | {"hada_t1": t, "hada_t2": u},
            conv + tucker(t, e.T, a) * tucker(u, g.T, c) / 2,
        ),
        "whole LoKr": (CONV, {"lokr_w1": small, "lokr_w2": large}, conv + kronecker(large)),
        "LoKr": (
            CONV,
            {"lokr_w1": small, "lokr_w2_a": p, "lokr_w2_b": q},
            conv + kronecker((p @ q).view_as(large)) / 2,
        ),
        "Tucker LoKr": (
            CONV,
            {"lokr_w1": small, "lokr_w2_a": r, "lokr_w2_b": s, "lokr_t2": t},
            conv + kronecker(tucker(t, r, s)) / 2,
        ),
        "difference": (LINEAR, {"diff": d @ c}, linear + d @ c),
    }


def variant_file(folder, weights, name):
    path, parts, expected = variants(weights[f"{LINEAR}.weight"], weights[f"{CONV}.weight"])[name]
    tensors = {f"{KOHYA[path]}.{k}": x.contiguous() for k, x in parts.items()}
    return saved(folder / "a.safetensors", tensors | {f"{KOHYA[path]}.alpha": 1.0}), path, expected


@pytest.mark.parametrize("name", variants(torch.ones(16, 16), torch.ones(32, 16, 3, 3)))
def test_a_style_gives_its_formulas_weights(teachers, weights, tmp_path, name):
    file, path, expected = variant_file(tmp_path, weights, name)
    settings = TeacherSettings(teacher=teachers["sd"], style_lora=file, style_weight=0.7)
    key = f"{path}.weight"
    expected = weights | {key: 0.3 * weights[key] + 0.7 * expected}
    torch.testing.assert_close(Teacher(settings).load("unet").state_dict(), expected)


def test_a_dora_is_applied_or_refused_by_name_wherever_it_is_given(
    teachers, weights, quick, tmp_path
):
    file, path, expected = variant_file(tmp_path, weights, "DoRA by input")
    pipe = load(file, base=teachers["sd"])
    torch.testing.assert_close(pipe.unet.get_submodule(path).weight, expected)
    with pytest.raises(ToolkitError, match="This is a DoRA"):
        pipe.load_lora_weights(file)
    with pytest.raises(ToolkitError, match=r"is a DoRA.*--lora-rank 0"):
        build("lcm-lora", **quick(tmp_path / "run", init=file))
    trained = build("lcm", **quick(tmp_path / "run", init=file))[0].networks.trainable
    torch.testing.assert_close(trained[f"{path}.weight"].data, expected)


PEFT = ("lora_A.weight", "lora_B.weight")
ATTENTION, HALF = LINEAR.removesuffix(".to_q"), {"r": 2, "lora_alpha": 1}
# A file's path, tensors and header, and any adapter_config.json.
LAYOUTS = {
    "kohya": ("a", plain(KOHYA[LINEAR], alpha=1), None, None),
    "LDM paths": (
        "a",
        plain("lora_unet_input_blocks_1_1_transformer_blocks_0_attn1_to_q", alpha=1.0),
        None,
        None,
    ),
    "ComfyUI": (
        "a",
        plain("diffusion_model.input_blocks.1.1.transformer_blocks.0.attn1.to_q", alpha=1.0),
        None,
        None,
    ),
    "attention processors": (
        "a",
        {
            f"{ATTENTION}.processor.to_q_lora.{k}.weight": x
            for k, x in (("down", DOWN), ("up", UP / 2))
        },
        None,
        None,
    ),
    "diffusers' header": (
        "a",
        plain(f"unet.{LINEAR}", *PEFT),
        {"unet.r": 2, "unet.lora_alpha": 8, "unet.alpha_pattern": {"attn1.to_q": 1}},
        None,
    ),
    "peft": ("adapter_model", plain(f"base_model.model.{LINEAR}", *PEFT), None, HALF),
    "rsLoRA": (
        "adapter_model",
        plain(f"base_model.model.{LINEAR}", "lora_A.default.weight", "lora_B.default.weight"),
        None,
        {"r": 2, "lora_alpha": 0.5**0.5, "use_rslora": True},
    ),
    "diffusers' LCM scripts": (
        "unet_lora/pytorch_lora_weights",
        plain(f"unet.base_model.model.{LINEAR}", *PEFT),
        None,
        HALF,
    ),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_is_the_same_lora(family, tmp_path, layout):
    name, tensors, header, config = LAYOUTS[layout]
    header = header and {"lora_adapter_metadata": json.dumps(header)}
    file = saved(tmp_path / f"{name}.safetensors", tensors, header)
    if config:
        (tmp_path / "adapter_config.json").write_text(json.dumps(config))
    found = StoredLora(file, family).factors("unet", family.skeleton)
    torch.testing.assert_close({k: x.update() for k, x in found.items()}, {LINEAR: UPDATE})


def test_uneven_ranks_and_text_layers_load_as_in_stock_diffusers(teachers, tmp_path):
    down, up = randoms((3, 16, 3, 3), (32, 3, 1, 1))
    tensors = plain(KOHYA[LINEAR], alpha=1.0)
    tensors |= plain("lora_te_text_model_" + TEXT.replace(".", "_"), alpha=6.0)
    tensors |= {f"{KOHYA[CONV]}.{k}": x for k, x in (("lora_down.weight", down), ("alpha", 0.5))}
    file = saved(tmp_path / "a.safetensors", tensors | {f"{KOHYA[CONV]}.lora_up.weight": up})
    pipe, stock = load(file, base=teachers["sd"]), load(teachers["sd"])
    stock.scheduler = diffusers.LCMScheduler.from_config(stock.scheduler.config)
    stock.load_lora_weights(file, adapter_name="student")
    for one in (pipe, stock):
        one.set_adapters("student", 0.5)
    expected = generated(stock, "a", num_inference_steps=4, guidance_scale=1)
    assert_same_image(generated(pipe, "a"), expected)


def wide(name, width):
    return plain(name) | {f"{name}.lora_down.weight": torch.ones(2, width)}


@pytest.mark.parametrize(
    ("tensors", "message"),
    [
        (wide(KOHYA[LINEAR].replace("attn1_to_q", "attn2_to_k"), 1024), r"for SD2\.x, .* SD1\.x"),
        (plain("lora_te2_text_model_encoder_layers_0_mlp_fc1"), r"for SDXL, .* SD1\.x"),
        (plain("transformer.single_transformer_blocks.0.attn.to_q", *PEFT), r"for FLUX, .* SD1\.x"),
        (wide(KOHYA[LINEAR], 8), "attn1.to_q has another shape"),
        (plain(KOHYA[LINEAR]) | plain("lora_unet_nowhere"), "no layer lora_unet_nowhere"),
        (plain(KOHYA[LINEAR]) | {"step": 1}, "step, which is no part"),
        (plain(KOHYA[LINEAR]) | plain(f"unet.{LINEAR}", alpha=1), "twice"),
        (plain(KOHYA[LINEAR], alpha=[1.0, 2.0]), "no usable alpha"),
        (plain(KOHYA[LINEAR]) | {"bundle_emb.a.vec": 1}, "a textual inversion"),
        ({f"{KOHYA[LINEAR]}.lora_down.weight": DOWN}, "lacks some of the tensors"),
        ({f"{KOHYA[LINEAR]}.oft_blocks": DOWN}, "an OFT"),
        (plain(KOHYA[LINEAR]) | {f"{KOHYA[LINEAR]}.lora_up.weight": UP / 0}, "non-finite"),
    ],
)
def test_what_cannot_be_applied_whole_is_refused_in_a_sentence(family, tmp_path, tensors, message):
    file = saved(tmp_path / "a.safetensors", tensors)
    with pytest.raises(ToolkitError, match=message) as refused:
        StoredLora(file, family).factors("unet", family.skeleton)
    assert len(str(refused.value)) < 200 + 2 * len(str(tmp_path))


@pytest.fixture(scope="module")
def stock(teachers):
    pipe = diffusers.DiffusionPipeline.from_pretrained(teachers["sd"])
    pipe.load_lora_weights(plain(KOHYA[LINEAR], alpha=torch.tensor(1.0)))
    return pipe, pipe.scheduler.config


TRAILING = {"timestep_spacing": "trailing"}
DDIM = TRAILING | {"set_alpha_to_one": False}  # as Stable Diffusion's own configs have it


@pytest.mark.parametrize(
    ("name", "scheduler", "options", "call"),
    [
        ("sdxl_lightning_2step_lora", "EulerDiscrete", TRAILING, {"num_inference_steps": 2}),
        ("Hyper-SD15-2steps-lora", "DDIM", DDIM, {"num_inference_steps": 2}),
        (
            "Hyper-SD15-3steps-CFG-lora",
            "DDIM",
            DDIM,
            {"num_inference_steps": 3, "guidance_scale": 5},
        ),
        ("Hyper-SD15-1step-lora", "TCD", {}, {"num_inference_steps": 1, "eta": 1.0}),
        ("TCD-SD15-LoRA/pytorch_lora_weights", "TCD", {}, {"num_inference_steps": 4, "eta": 0.3}),
        ("dmd2_sdxl_4step_lora_fp16 (1)", "LCM", {}, {"timesteps": [999, 749, 499, 249]}),
        ("dmd2_sdxl_1step", "LCM", {}, {"timesteps": [399]}),
        ("unknown", "LCM", {}, {"num_inference_steps": 4}),
    ],
)
def test_published_loras_get_their_authors_settings(
    teachers, stock, tmp_path, capsys, name, scheduler, options, call
):
    (stock, config), tensors = stock, plain(KOHYA[LINEAR], alpha=1.0)
    pipe = load(saved(tmp_path / f"{name}.safetensors", tensors), base=teachers["sd"])
    assert "; assuming " in capsys.readouterr().err
    stock.scheduler = getattr(diffusers, f"{scheduler}Scheduler").from_config(config, **options)
    assert_same_image(generated(pipe, "a"), generated(stock, "a", **{"guidance_scale": 0} | call))


def test_a_folder_whose_scheduler_is_tcd_takes_few_steps(teachers, tmp_path):
    pipe = diffusers.DiffusionPipeline.from_pretrained(teachers["sd"])
    pipe.scheduler = diffusers.TCDScheduler.from_config(pipe.scheduler.config)
    pipe.save_pretrained(tmp_path)
    expected = generated(pipe, "a", num_inference_steps=4, guidance_scale=0, eta=0.3)
    assert_same_image(generated(load(tmp_path), "a"), expected)


def test_a_style_keeps_its_bases_sampling(teachers, students, tmp_path):
    file = saved(tmp_path / "lightning.safetensors", plain(KOHYA[LINEAR]), {"ss_dataset_dirs": ""})
    assert locate(file, {"teacher": teachers["sd"]}).scheduler() is None
    student = locate(file, {"teacher": students("lcm", "sd")})
    assert student.scheduler().config == locate(students("lcm", "sd"), {}).scheduler().config


def test_one_file_of_a_repository_is_fetched_by_its_name(own_hub, teachers, tmp_path):
    for steps in (2, 8):
        saved(tmp_path / "repo" / f"lightning_{steps}step.safetensors", plain(KOHYA[LINEAR]))
    own_hub.publish("someone/fast", tmp_path / "repo")
    with pytest.raises(ToolkitError, match=r"such as (someone/fast/\S+)\.$"):
        load("someone/fast")
    student = locate("someone/fast/lightning_8step.safetensors", {"teacher": teachers["sd"]})
    assert student.manifest["sampling"] == {"steps": 8, "sampler": "euler"}
    assert own_hub.fetched == {"lightning_8step.safetensors"}
