"""SiT (arXiv 2401.08740): DiT's transformer on a continuous path, called as a U-Net is."""

from typing import Any

import torch
from diffusers import ConfigMixin, ModelMixin
from diffusers.configuration_utils import register_to_config
from diffusers.models.attention import FeedForward
from diffusers.models.attention_processor import Attention
from diffusers.models.embeddings import PatchEmbed, TimestepEmbedding, Timesteps
from diffusers.models.modeling_outputs import Transformer2DModelOutput
from diffusers.models.normalization import AdaLayerNormContinuous, AdaLayerNormZero
from torch import Tensor, nn

TIME_FEATURES = 256


class Block(nn.Module):
    """diffusers' own DiT block embeds time and class afresh, which adds a tenth to the weights."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.norm1 = AdaLayerNormZero(width)
        self.attn = Attention(width, heads=heads, dim_head=width // heads, bias=True)
        self.norm2 = nn.LayerNorm(width, 1e-6, elementwise_affine=False)
        self.ff = FeedForward(width, activation_fn="gelu")

    def forward(self, tokens: Tensor, embedding: Tensor) -> Tensor:
        normed, *modulation = self.norm1(tokens, emb=embedding)
        attention_gate, shift, scale, gate = (part[:, None] for part in modulation)
        tokens = tokens + attention_gate * self.attn(normed)
        return tokens + gate * self.ff(self.norm2(tokens) * (1 + scale) + shift)


class SiT(ModelMixin, ConfigMixin):
    _supports_gradient_checkpointing = True
    config: Any

    @register_to_config
    def __init__(
        self,
        sample_size: int,
        in_channels: int,
        out_channels: int,
        patch_size: int,
        width: int,
        depth: int,
        heads: int,
        num_class_embeds: int | None = None,
        time_cond_proj_dim: int | None = None,
    ) -> None:
        super().__init__()
        self.patches = PatchEmbed(sample_size, sample_size, patch_size, in_channels, width)
        self.time_proj = Timesteps(TIME_FEATURES, flip_sin_to_cos=True, downscale_freq_shift=0)
        self.time_embedding = TimestepEmbedding(
            TIME_FEATURES, width, cond_proj_dim=time_cond_proj_dim
        )
        self.class_embedding = nn.Embedding(num_class_embeds, width) if num_class_embeds else None
        self.blocks = nn.ModuleList(Block(width, heads) for _ in range(depth))
        self.norm_out = AdaLayerNormContinuous(width, width, elementwise_affine=False, eps=1e-6)
        self.to_pixels = nn.Linear(width, out_channels * patch_size**2)
        self.gradient_checkpointing = False
        self._initialise()

    @torch.no_grad()
    def _initialise(self) -> None:
        """As DiT does: every block starts as the identity, and the output at zero."""
        norms = (x for x in self.modules() if isinstance(x, AdaLayerNormZero))
        silent = {self.to_pixels, self.norm_out.linear, *(norm.linear for norm in norms)}
        for layer in self.modules():
            if isinstance(layer, nn.Linear | nn.Conv2d):
                nn.init.xavier_uniform_(layer.weight.flatten(1), gain=layer not in silent)
                if layer.bias is not None:
                    layer.bias.zero_()
            elif isinstance(layer, nn.Embedding):
                layer.weight.normal_(std=0.02)

    def forward(
        self,
        sample: Tensor,
        timestep: Tensor,
        encoder_hidden_states: None = None,
        class_labels: Tensor | None = None,
        timestep_cond: Tensor | None = None,
    ) -> Transformer2DModelOutput:
        times = self.time_proj(timestep.expand(len(sample))).to(sample.dtype)
        embedding = self.time_embedding(times, timestep_cond)
        if self.class_embedding is not None:
            embedding = embedding + self.class_embedding(class_labels)
        tokens = self.patches(sample)
        for block in self.blocks:
            if self.gradient_checkpointing and torch.is_grad_enabled():
                tokens = self._gradient_checkpointing_func(block, tokens, embedding)
            else:
                tokens = block(tokens, embedding)
        patch = self.config.patch_size
        stacked = self.to_pixels(self.norm_out(tokens, embedding)).transpose(1, 2)
        grid = stacked.unflatten(2, (sample.shape[2] // patch, -1))
        return Transformer2DModelOutput(nn.functional.pixel_shuffle(grid, patch))
