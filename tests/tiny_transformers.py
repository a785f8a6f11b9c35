"""Random pipelines of each flow transformer family, for 16 px."""

import diffusers
import torch
import transformers

from benchmarks.random_models import byte_tokenizer

VAE = {
    "down_block_types": ("DownEncoderBlock2D",) * 2,
    "up_block_types": ("UpDecoderBlock2D",) * 2,
    "block_out_channels": (8, 8),
    "layers_per_block": 1,
    "norm_num_groups": 2,
    "latent_channels": 4,
}
HEADS = {"num_attention_heads": 2, "attention_head_dim": 8, "joint_attention_dim": 24}
TEXT = {"vocab_size": 514, "hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
TEXT |= {"bos_token_id": 0, "eos_token_id": 1, "pad_token_id": 1}
QWEN = TEXT | {"num_key_value_heads": 1, "head_dim": 4, "num_hidden_layers": 2}
Scheduler = diffusers.FlowMatchEulerDiscreteScheduler


def shifted_vae():
    return diffusers.AutoencoderKL(**VAE, scaling_factor=1.5, shift_factor=0.06)


def clip(kind):
    return kind(transformers.CLIPTextConfig(**TEXT, num_hidden_layers=2, projection_dim=8))


def t5():
    sizes = {"d_model": 24, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 2}
    return transformers.T5EncoderModel(transformers.T5Config(vocab_size=514, **sizes))


def sd3(tokenizer, with_t5=True):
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
        **HEADS,
    )
    clips = [*(clip(transformers.CLIPTextModelWithProjection), tokenizer) for _ in range(2)]
    third = (t5(), tokenizer) if with_t5 else (None, None)
    parts = (transformer, Scheduler(shift=3.0), shifted_vae(), *clips, *third)
    return diffusers.StableDiffusion3Pipeline(*parts)


def klein(tokenizer):
    vae = diffusers.AutoencoderKLFlux2(**VAE)
    vae.bn.running_mean.normal_()
    vae.bn.running_var.uniform_(0.5, 2)
    text = transformers.Qwen3ForCausalLM(
        transformers.Qwen3Config(**QWEN | {"num_hidden_layers": 27, "tie_word_embeddings": True})
    )
    transformer = diffusers.Flux2Transformer2DModel(
        in_channels=16,
        num_layers=1,
        num_single_layers=1,
        axes_dims_rope=(2, 2, 2, 2),
        guidance_embeds=False,
        **HEADS,
    )
    scheduler = Scheduler(shift=3.0, use_dynamic_shifting=True)
    return diffusers.Flux2KleinPipeline(scheduler, vae, text, tokenizer, transformer)


def z_image(tokenizer):
    sizes = {"dim": 16, "n_layers": 2, "n_refiner_layers": 1, "n_heads": 2, "n_kv_heads": 2}
    transformer = diffusers.ZImageTransformer2DModel(
        in_channels=4, cap_feat_dim=8, axes_dims=[4, 2, 2], **sizes
    )
    for token in (transformer.x_pad_token, transformer.cap_pad_token):
        torch.nn.init.normal_(token)
    text = transformers.Qwen3Model(transformers.Qwen3Config(**QWEN))
    return diffusers.ZImagePipeline(
        Scheduler(shift=6.0), shifted_vae(), text, tokenizer, transformer
    )


def flux(tokenizer):
    transformer = diffusers.FluxTransformer2DModel(
        in_channels=16,
        num_layers=1,
        num_single_layers=1,
        pooled_projection_dim=8,
        guidance_embeds=True,
        axes_dims_rope=(2, 2, 4),
        **HEADS,
    )
    texts = (clip(transformers.CLIPTextModel), tokenizer, t5(), tokenizer)
    scheduler = Scheduler(shift=3.0, use_dynamic_shifting=True)
    return diffusers.FluxPipeline(scheduler, shifted_vae(), *texts, transformer)


def qwen_image(tokenizer):
    vae = diffusers.AutoencoderKLQwenImage(
        base_dim=4,
        z_dim=4,
        dim_mult=[1, 2],
        num_res_blocks=1,
        temperal_downsample=[True],
        latents_mean=[0.1, -0.2, 0.3, 0],
        latents_std=[1, 2, 0.5, 1.5],
    )
    rope = {"rope_type": "default", "mrope_section": [2, 2, 2], "rope_theta": 1e6}
    config = transformers.Qwen2_5_VLConfig(
        text_config=QWEN | {"hidden_size": 24, "head_dim": 12, "rope_parameters": rope},
        vision_config={"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 2},
    )
    transformer = diffusers.QwenImageTransformer2DModel(
        in_channels=16, out_channels=4, num_layers=2, axes_dims_rope=(2, 2, 4), **HEADS
    )
    scheduler = Scheduler(use_dynamic_shifting=True, shift_terminal=0.02, max_shift=0.9)
    text = transformers.Qwen2_5_VLForConditionalGeneration(config)
    return diffusers.QwenImagePipeline(scheduler, vae, text, tokenizer, transformer)


BUILDERS = {
    "sd3": sd3,
    "flux2-klein": klein,
    "z-image": z_image,
    "flux": flux,
    "qwen-image": qwen_image,
}


def tiny_pipeline(name):
    tokenizer = byte_tokenizer()
    tokenizer.chat_template = "{{ messages[0].content }}"
    torch.manual_seed(0)
    return sd3(tokenizer, with_t5=False) if name == "sd3-without-t5" else BUILDERS[name](tokenizer)
