"""SD3 and FLUX.2 klein, against their stock pipelines."""

import diffusers
import pytest
import torch
import transformers
from diffusers import AutoencoderKL, DiffusionPipeline
from safetensors.torch import load_file
from support import REAL_ARCHITECTURES, build, export, generated, last_checkpoint, seeded
from transformers import CLIPTextConfig, CLIPTextModelWithProjection

from benchmarks.random_models import byte_tokenizer
from lcm_toolkit import ToolkitError, evaluate, load, train
from lcm_toolkit.families import family_of
from lcm_toolkit.loaders.source import LORA_FILE, ModelSource
from lcm_toolkit.models.autoencoder import Autoencoder
from lcm_toolkit.models.lora import factors_of, with_adapters

UNEVEN, FAMILIES = ["a", "a tall tree at night"], ["sd3", "flux2-klein"]


def tiny_transformer_pipeline(name):
    """`sd3`, `sd3-without-t5` or `flux2-klein`, for 16 px."""
    tokenizer = byte_tokenizer()
    torch.manual_seed(0)
    vae = {
        "down_block_types": ("DownEncoderBlock2D",) * 2,
        "up_block_types": ("UpDecoderBlock2D",) * 2,
        "block_out_channels": (8, 8),
        "layers_per_block": 1,
        "norm_num_groups": 2,
        "latent_channels": 4,
    }
    heads = {"num_attention_heads": 2, "attention_head_dim": 8, "joint_attention_dim": 24}
    text = {"vocab_size": len(tokenizer), "hidden_size": 8, "intermediate_size": 8}
    text |= {"num_attention_heads": 2, "bos_token_id": 0, "eos_token_id": 1, "pad_token_id": 1}
    if name == "flux2-klein":
        tokenizer.chat_template = "{{ messages[0].content }}"
        autoencoder = diffusers.AutoencoderKLFlux2(**vae).eval()
        autoencoder.bn.running_mean.normal_()
        autoencoder.bn.running_var.uniform_(0.5, 2)
        qwen = transformers.Qwen3Config(
            **text, num_hidden_layers=27, num_key_value_heads=1, head_dim=4
        )
        transformer = diffusers.Flux2Transformer2DModel(
            in_channels=16,
            num_layers=1,
            num_single_layers=1,
            axes_dims_rope=(2, 2, 2, 2),
            guidance_embeds=False,
            **heads,
        )
        scheduler = diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0, use_dynamic_shifting=True)
        encoder = transformers.Qwen3ForCausalLM(qwen).eval()
        return diffusers.Flux2KleinPipeline(scheduler, autoencoder, encoder, tokenizer, transformer)
    clip = CLIPTextConfig(**text, num_hidden_layers=2, projection_dim=8)
    t5 = transformers.T5Config(
        vocab_size=len(tokenizer), d_model=24, d_kv=4, d_ff=8, num_layers=1, num_heads=2
    )
    transformer = diffusers.SD3Transformer2DModel(
        sample_size=8,
        in_channels=4,
        out_channels=4,
        num_layers=2,
        caption_projection_dim=16,
        pooled_projection_dim=16,
        pos_embed_max_size=16,
        dual_attention_layers=(0,),
        qk_norm="rms_norm",
        **heads,
    )
    return diffusers.StableDiffusion3Pipeline(
        transformer,
        diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0),
        AutoencoderKL(**vae, scaling_factor=1.5, shift_factor=0.06).eval(),
        *(CLIPTextModelWithProjection(clip).eval(), tokenizer),
        *(CLIPTextModelWithProjection(clip).eval(), tokenizer),
        *((transformers.T5EncoderModel(t5).eval(), tokenizer) if name == "sd3" else (None, None)),
    )


@pytest.fixture(scope="module")
def settings(quick_for, tmp_path_factory):
    root = tmp_path_factory.mktemp("transformers")

    def of(family, method, output, **changes):
        if not (root / family).exists():
            tiny_transformer_pipeline(family).save_pretrained(root / family)
        usual = {"teacher": root / family, "resolution": 16, "batch_size": 2, "max_steps": 2}
        return quick_for(method, output, **usual | changes)

    return of


def sampled(denoiser, encoder, times, side=16):
    """Pictures, from the noise that a stock pipeline takes from the same seed."""
    generator, family = seeded(), denoiser.family
    noises = [torch.randn(2, *family.latent_shape(side), generator=generator)]
    for _ in times:  # klein draws its later noises as rows of tokens
        noise = torch.randn(noises[0].shape, generator=generator)
        as_tokens = noise.view(2, *noise.shape[2:], -1).permute(0, 3, 1, 2)
        noises.append(as_tokens if family.name == "flux2-klein" else noise)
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
        expected = generated(
            stock, prompt=UNEVEN, num_inference_steps=steps, height=side, width=side
        )
        found = sampled(method.networks.teacher, encoder, times, side)
        torch.testing.assert_close(found, expected, atol=1e-5, rtol=0)


def test_kleins_latents_are_its_pipelines(settings, tmp_path):
    teacher = settings("flux2-klein", "lcm-lora", tmp_path)["teacher"]
    pixels, family = torch.randn(2, 3, 16, 24, generator=seeded()), family_of(ModelSource(teacher))
    expected = DiffusionPipeline.from_pretrained(teacher)._encode_vae_image(pixels, None)
    found = Autoencoder(family, torch.device("cpu")).encode(pixels)[0]
    torch.testing.assert_close(found, expected, atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize("family", FAMILIES)
def test_every_route_draws_the_trained_student(settings, tmp_path, family):
    given = settings(family, "lcm-lora", tmp_path / "run", learning_rate=0.1, lora_alpha=24)
    run, (method, encoder) = train("lcm-lora", **given), build("lcm-lora", **given)
    student = method.networks.student
    untrained = sampled(student, encoder, student.schedule.sampling_times(4))
    for key, weight in last_checkpoint(run).items():
        method.networks.trainable[key].data.copy_(weight)
    expected = {n: sampled(student, encoder, student.schedule.sampling_times(n)) for n in (1, 3, 4)}
    assert (expected[4] - untrained).abs().max() > 0.01

    custom = DiffusionPipeline.from_pretrained(
        given["teacher"], custom_pipeline=str(run), trust_remote_code=True
    )
    custom.load_lora_weights(run)
    size = {"height": 16, "width": 16}
    routes = [(load(run), {}), (load(export(run, tmp_path / "whole", "diffusers")), {})]
    for (pipe, call), steps in zip([*routes, (custom, size)], expected, strict=True):
        found = generated(pipe, prompt=UNEVEN, num_inference_steps=steps, **call)
        torch.testing.assert_close(found, expected[steps], atol=1e-4, rtol=0)

    code = (run / "README.md").read_text().split("```python")[1].split("```")[0]
    code = code.replace("path/to/teacher", str(given["teacher"])).replace(
        "path/to/this/model", str(run)
    )
    code = code.replace('"a lighthouse at dawn"', "UNEVEN, **call").replace(".images[0]", ".images")
    card = {"UNEVEN": UNEVEN, "call": size | {"output_type": "pt"}}
    exec(code.replace("image = ", "import torch; torch.manual_seed(0); image = "), card)
    torch.testing.assert_close(card["image"], expected[4], atol=1e-4, rtol=0)


@pytest.mark.parametrize("method", ["dmd2", "add", "cd", "scm", "auto"])
@pytest.mark.parametrize("family", FAMILIES)
def test_each_method_trains_every_adapter(settings, tmp_path, family, method):
    run = train(method, **settings(family, method, tmp_path, lora_rank=2))
    untouched = [k for k, x in load_file(run / LORA_FILE).items() if not x.any()]
    # What SD3's last block would give the text is never used.
    assert all("blocks.1.attn.add_q_proj" in name for name in untouched)


def test_the_undistilled_row_takes_the_students_steps(settings, tmp_path):
    run = train("lcm-lora", **settings("sd3", "lcm-lora", tmp_path / "run", learning_rate=1e-12))
    scored = evaluate(run, output=tmp_path / "report", samples=8, metrics=[], teacher_steps=1)
    scores = {(x.name, x.steps): x.scores["patch_distance"] for x in scored.rows}
    assert scores["Student", 4] == pytest.approx(scores["Undistilled", 4], rel=1e-3)


def test_klein_takes_no_negative_prompt(settings, tmp_path):
    with pytest.raises(ToolkitError, match="takes no --negative-prompt"):
        train("lcm-lora", **settings("flux2-klein", "lcm-lora", tmp_path, negative_prompt="dull"))


@pytest.mark.skipif(not REAL_ARCHITECTURES.is_dir(), reason="needs the real models' configs")
@pytest.mark.parametrize("name", ["sd3.5-medium", "flux2-klein-base-4b"])
def test_diffusers_takes_every_key_of_a_full_size_lora(name):
    family = family_of(ModelSource(REAL_ARCHITECTURES / name))
    adapted = with_adapters(family.skeleton, family.lora_targets, 2, 2)
    weights = {k: torch.ones(x.shape) for k, x in adapted.named_parameters() if x.requires_grad}
    tensors = family.pipeline_class().lora_state_dict(family.lora_tensors(factors_of(weights, 2)))
    stock = family.source.skeleton("transformer")
    stock.load_lora_adapter(tensors, adapter_name="default", low_cpu_mem_usage=True)
    found = {k: x.shape for k, x in stock.named_parameters() if ".lora_" in k}
    assert found == {k: x.shape for k, x in weights.items()}
    assert {x.scaling["default"] for x in stock.modules() if hasattr(x, "lora_A")} == {1}
