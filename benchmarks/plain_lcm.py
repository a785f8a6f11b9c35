"""LCM distillation in plain diffusers and peft, with nothing from lcm_toolkit.

It does the work of diffusers' `examples/consistency_distillation` scripts: encoders at every step,
and one teacher pass per guidance branch. The training benchmark times it, and the tests
use its loss as their oracle.
"""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

import torch
from diffusers import DiffusionPipeline, LCMScheduler
from peft import LoraConfig, inject_adapter_in_model
from torch import Tensor

from benchmarks.harness import DEVICE

LORA_TARGETS = (
    "to_q to_k to_v to_out.0 proj_in proj_out ff.net.0.proj ff.net.2 conv1 conv2 conv_shortcut "
    "downsamplers.0.conv upsamplers.0.conv time_emb_proj"
)


def add_lora(unet: Any, rank: int, alpha: float) -> None:
    config = LoraConfig(r=rank, lora_alpha=alpha, target_modules=LORA_TARGETS.split())
    if hasattr(unet, "add_adapter"):
        unet.add_adapter(config)
    else:  # a pixel U-Net
        inject_adapter_in_model(config, unet)


@torch.no_grad()
def unet_inputs(pipeline: Any, prompts: list[str], framing: Tensor, guided: bool) -> list[dict]:
    """The U-Net's arguments for the prompts and, if `guided`, for the unconditional branch."""
    embeddings = pipeline.encode_prompt(
        prompt=prompts,
        device=framing.device,
        num_images_per_prompt=1,
        do_classifier_free_guidance=guided,
    )
    inputs = [{"encoder_hidden_states": text} for text in embeddings[:2]]
    for branch, pooled in zip(inputs, embeddings[2:], strict=False):
        branch["added_cond_kwargs"] = {"text_embeds": pooled, "time_ids": framing}
    return inputs[: 1 + guided]


def plain_loss(
    scheduler: LCMScheduler,
    networks: tuple[Any, Any, Any],
    inputs: list[dict],
    latents: Tensor,
    noise: Tensor,
    start: Tensor,
    w: Tensor,
    skip: int = 20,
    w_embedding: Tensor | None = None,
    as_teacher: Any = nullcontext,
) -> Tensor:
    """`networks` are teacher, student and target; `w` is the papers' guidance_scale - 1."""
    teacher, student, target = networks
    signal = scheduler.alphas_cumprod.to(latents.device)
    embedded = {} if w_embedding is None else {"timestep_cond": w_embedding}
    end, w = (start - skip).clamp(min=0), w.view(-1, 1, 1, 1)

    def alpha_and_sigma(t: Tensor) -> tuple[Tensor, Tensor]:
        return signal[t].sqrt().view(-1, 1, 1, 1), (1 - signal[t]).sqrt().view(-1, 1, 1, 1)

    def predict(unet: Any, x: Tensor, t: Tensor, **arguments: Any) -> tuple[Tensor, Tensor]:
        output, (alpha, sigma) = unet(x, t, **arguments).sample.float(), alpha_and_sigma(t)
        if scheduler.config.prediction_type == "v_prediction":
            return alpha * x - sigma * output, alpha * output + sigma * x
        return (x - sigma * output) / alpha, output

    def consistency(unet: Any, x: Tensor, t: Tensor) -> Tensor:
        keep, replace = scheduler.get_scalings_for_boundary_condition_discrete(t.view(-1, 1, 1, 1))
        return keep * x + replace * predict(unet, x, t, **embedded, **inputs[0])[0]

    noisy = scheduler.add_noise(latents, noise, start)
    prediction = consistency(student, noisy, start)
    with torch.no_grad():
        with as_teacher():
            branches = [predict(teacher, noisy, start, **branch) for branch in inputs]
        with_text, without = branches[0], branches[-1]
        x0, epsilon = (c + w * (c - u) for c, u in zip(with_text, without, strict=True))
        alpha, sigma = alpha_and_sigma(end)
        wanted = consistency(target, alpha * x0 + sigma * epsilon, end)
    return (((prediction - wanted) ** 2 + 0.001**2).sqrt() - 0.001).mean()


class PlainTrainer:
    """As the scripts are with --allow_tf32, and their teacher and VAE in the compute type.

    The SD script's student is a second U-Net in fp32; the SDXL script switches adapters off.
    """

    def __init__(
        self,
        model: Path,
        dtype: torch.dtype,
        side: int,
        rank: int,
        rate: float = 1e-4,
        guidance: float = 8.5,
    ) -> None:
        torch.backends.cuda.matmul.allow_tf32 = True
        self.dtype, self.side, self.w = dtype, side, guidance - 1
        self.pipeline = DiffusionPipeline.from_pretrained(model, dtype=dtype).to(DEVICE)
        self.teacher = self.student = self.pipeline.unet.requires_grad_(False)
        if not hasattr(self.pipeline, "text_encoder_2"):
            folder = model / "unet" if (model / "unet").exists() else model
            self.student = type(self.teacher).from_pretrained(folder, dtype=torch.float32)
        add_lora(self.student.requires_grad_(False).to(DEVICE), rank, rank)
        self.weights = [p for p in self.student.parameters() if p.requires_grad]
        for weight in self.weights if dtype == torch.float16 else ():
            weight.data = weight.data.float()
        self.optimiser = torch.optim.AdamW(self.weights, lr=rate, weight_decay=0)
        self.scaler = torch.amp.GradScaler(DEVICE.type, enabled=dtype == torch.float16)
        self.scheduler = LCMScheduler.from_config(self.pipeline.scheduler.config)
        self._unconditional: dict[int, dict] = {}

    @contextmanager
    def _as_teacher(self) -> Iterator[None]:
        if self.teacher is self.student:
            self.student.disable_adapters()
        yield
        if self.teacher is self.student:
            self.student.enable_adapters()

    def _encoded(self, pixels: Tensor, prompts: list[str]) -> tuple[Tensor, list[dict]]:
        if not hasattr(self.pipeline, "vae"):
            return pixels.to(DEVICE), [{}]
        vae, size = self.pipeline.vae, len(pixels)
        framing = torch.tensor([[self.side, self.side, 0, 0, self.side, self.side]] * size).to(
            DEVICE
        )
        if size not in self._unconditional:
            self._unconditional[size] = unet_inputs(self.pipeline, [""] * size, framing, True)[1]
        inputs = [*unet_inputs(self.pipeline, prompts, framing, False), self._unconditional[size]]
        with torch.no_grad():
            posterior = vae.encode(pixels.to(DEVICE, non_blocking=True).to(self.dtype)).latent_dist
        return posterior.sample() * vae.config.scaling_factor, inputs

    def step(self, pixels: Tensor, prompts: list[str]) -> None:
        (latents, inputs), size = self._encoded(pixels, prompts), len(pixels)
        start = torch.randint(1, 51, (size,), device=DEVICE) * 20 - 1
        w, noise = torch.full((size,), self.w, device=DEVICE), torch.randn_like(latents)
        networks = (self.teacher, self.student, self.student)
        with torch.autocast(DEVICE.type, self.dtype, enabled=self.dtype != torch.float32):
            loss = plain_loss(
                self.scheduler,
                networks,
                inputs,
                latents,
                noise,
                start,
                w,
                as_teacher=self._as_teacher,
            )
        self.scaler.scale(loss).backward()
        self.scaler.unscale_(self.optimiser)
        torch.nn.utils.clip_grad_norm_(self.weights, 1.0)
        self.scaler.step(self.optimiser)
        self.scaler.update()
        self.optimiser.zero_grad()
