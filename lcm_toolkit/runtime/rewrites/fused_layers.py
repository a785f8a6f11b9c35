"""diffusers' blocks on the Triton kernels, keeping images channels-last throughout."""

from typing import Any

import torch
from diffusers.models.activations import GEGLU
from diffusers.models.resnet import ResnetBlock2D
from diffusers.models.transformers.transformer_2d import Transformer2DModel
from torch import Tensor, nn
from torch.nn import functional

from lcm_toolkit.runtime.rewrites.fused_ops import BiasedSum, FrozenLayerNorm, GatedGelu, GroupNorm
from lcm_toolkit.runtime.rewrites.low_rank import LowRankConv, OnPixels


def _normed(norm: Any, images: Tensor, silu: bool, shift: Tensor | None = None) -> Tensor:
    return GroupNorm.apply(images, shift, norm.weight, norm.bias, norm.num_groups, norm.eps, silu)


def _take_bias(conv: Any) -> nn.Parameter:
    conv = conv.base if isinstance(conv, LowRankConv) else conv
    bias, conv.bias = conv.bias, None
    return bias


class Pointwise(nn.Module):
    """A 1x1 convolution on rows of channels, where a matrix product adds its bias for free."""

    def __init__(self, conv: nn.Conv2d) -> None:
        super().__init__()
        self.weight, self.bias = conv.weight, conv.bias

    def forward(self, rows: Tensor) -> Tensor:
        return functional.linear(rows, self.weight.flatten(1), self.bias)


def _on_rows(layer: nn.Module) -> nn.Module:
    if isinstance(layer, OnPixels):
        return layer.linear
    return Pointwise(layer) if type(layer) is nn.Conv2d else layer


class FusedResnet(nn.Module):
    """The biases and the time embedding are added by the kernels that follow each convolution."""

    def __init__(self, block: Any) -> None:
        super().__init__()
        self.norm1, self.norm2, self.time = block.norm1, block.norm2, block.time_emb_proj
        self.conv1, self.conv2 = block.conv1, block.conv2
        self.bias1, self.bias2 = _take_bias(self.conv1), _take_bias(self.conv2)
        self.shortcut = block.conv_shortcut and OnPixels(_on_rows(block.conv_shortcut))

    def forward(self, images: Tensor, temb: Tensor | None = None) -> Tensor:
        shift = self.bias1 + self.time(functional.silu(temb)) if self.time else self.bias1  # type: ignore[arg-type]
        hidden = self.conv1(_normed(self.norm1, images, True))
        hidden = self.conv2(_normed(self.norm2, hidden, True, shift))
        skipped = self.shortcut(images) if self.shortcut else images
        return BiasedSum.apply(hidden, skipped, self.bias2)


class FusedTransformer(nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.norm, self.blocks = model.norm, model.transformer_blocks
        self.proj_in, self.proj_out = _on_rows(model.proj_in), _on_rows(model.proj_out)
        self.gradient_checkpointing = False
        self._gradient_checkpointing_func: Any = None

    def forward(
        self, images: Tensor, encoder_hidden_states: Tensor, **unused: Any
    ) -> tuple[Tensor]:
        rows = self.proj_in(_normed(self.norm, images, False).permute(0, 2, 3, 1).flatten(1, 2))
        for block in self.blocks:
            if self.gradient_checkpointing and torch.is_grad_enabled():
                rows = self._gradient_checkpointing_func(block, rows, None, encoder_hidden_states)
            else:
                rows = block(rows, None, encoder_hidden_states)
        return (images + self.proj_out(rows).unflatten(1, images.shape[2:]).permute(0, 3, 1, 2),)


class FusedGeglu(GEGLU):
    def forward(self, rows: Tensor) -> Tensor:
        return GatedGelu.apply(self.proj(rows))


class FusedLayerNorm(nn.LayerNorm):
    def forward(self, rows: Tensor) -> Tensor:
        if not self.weight.requires_grad:
            return FrozenLayerNorm.apply(rows, self.weight, self.bias, self.eps)
        with torch.autocast(rows.device.type, enabled=False):  # it would widen the rows to fp32
            weight, bias = self.weight.to(rows.dtype), self.bias.to(rows.dtype)
            return functional.layer_norm(rows, self.normalized_shape, weight, bias, self.eps)


class FusedNormAndSilu(nn.GroupNorm):
    def forward(self, images: Tensor) -> Tensor:
        return _normed(self, images, True)


def _is_plain_resnet(block: Any) -> bool:
    adds_time = block.time_embedding_norm == "default" or block.time_emb_proj is None
    usual = adds_time and block.output_scale_factor == 1
    unusual = block.upsample or block.downsample or block.skip_time_act
    known = all(type(conv) in (nn.Conv2d, LowRankConv) for conv in (block.conv1, block.conv2))
    shortcut = block.conv_shortcut is None or type(block.conv_shortcut) in (nn.Conv2d, OnPixels)
    parts = (block.norm1, block.norm2, block.nonlinearity)
    is_stock = tuple(map(type, parts)) == (nn.GroupNorm, nn.GroupNorm, nn.SiLU)
    return usual and known and shortcut and is_stock and not unusual


def _is_plain_transformer(model: Any) -> bool:
    projections = (model.proj_in, model.proj_out)
    on_rows = model.use_linear_projection or {*map(type, projections)} <= {nn.Conv2d, OnPixels}
    return on_rows and type(model.norm) is nn.GroupNorm


def fused(module: Any) -> nn.Module:
    """One module of a copy in its fused form, if it has one. The module is used up."""
    kind = type(module)
    if kind is ResnetBlock2D and _is_plain_resnet(module):
        return FusedResnet(module)
    if kind is Transformer2DModel and _is_plain_transformer(module):
        return FusedTransformer(module)
    if kind is GEGLU:
        module.__class__ = FusedGeglu
    elif kind is nn.LayerNorm and module.bias is not None:
        module.__class__ = FusedLayerNorm
    elif type(getattr(module, "conv_norm_out", None)) is nn.GroupNorm and isinstance(
        module.conv_act, nn.SiLU
    ):
        module.conv_norm_out.__class__, module.conv_act = FusedNormAndSilu, nn.Identity()
    return module
