"""diffusers' blocks on the Triton kernels, keeping images channels-last throughout."""

from collections.abc import Callable, Container, Iterable
from functools import partial
from itertools import accumulate, pairwise
from typing import Any

import torch
from diffusers.models.activations import GEGLU
from diffusers.models.attention import BasicTransformerBlock
from diffusers.models.resnet import ResnetBlock2D
from diffusers.models.transformers.transformer_2d import Transformer2DModel
from torch import Tensor, nn
from torch.nn import functional

from lcm_toolkit.runtime.rewrites.fused_ops import BiasedSum, FrozenLayerNorm, GatedGelu, GroupNorm
from lcm_toolkit.runtime.rewrites.layers import is_plain_resnet
from lcm_toolkit.runtime.rewrites.low_rank import LowRankConv, OnPixels

SD_BLOCKS = {
    *("DownBlock2D", "CrossAttnDownBlock2D", "UNetMidBlock2DCrossAttn", "UNetMidBlock2D", None),
    *("UpBlock2D", "CrossAttnUpBlock2D"),
}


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
        self.columns: slice | None = None  # of `temb`, once that holds every block's shift

    def forward(self, images: Tensor, temb: Any = None) -> Tensor:
        if self.columns:
            shift = temb[:, self.columns]
        else:
            shift = self.bias1 + self.time(functional.silu(temb)) if self.time else self.bias1
        hidden = self.conv1(_normed(self.norm1, images, True))
        hidden = self.conv2(_normed(self.norm2, hidden, True, shift))
        skipped = self.shortcut(images) if self.shortcut else images
        return BiasedSum.apply(hidden, skipped, self.bias2)


def _added_and_normed(norm: Any, rows: Tensor, update: Tensor | None) -> tuple[Tensor, Tensor]:
    if not norm.weight.requires_grad:
        return FrozenLayerNorm.apply(rows, update, norm.weight, norm.bias, norm.eps)
    rows = rows if update is None else rows + update
    with torch.autocast(rows.device.type, enabled=False):  # it would widen the rows to fp32
        weight, bias = norm.weight.to(rows.dtype), norm.bias.to(rows.dtype)
        return rows, functional.layer_norm(rows, norm.normalized_shape, weight, bias, norm.eps)


def _through(blocks: Iterable[Any], rows: Tensor, text: Tensor) -> Tensor:
    """Transformer blocks, where each branch is added to the rows by the norm that follows it."""
    update: Any = None
    for block in blocks:
        rows, normed = _added_and_normed(block.norm1, rows, update)
        rows, normed = _added_and_normed(block.norm2, rows, block.attn1(normed))
        rows, normed = _added_and_normed(block.norm3, rows, block.attn2(normed, text))
        update = block.ff(normed)
    return rows + update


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
        if self.gradient_checkpointing and torch.is_grad_enabled():
            for block in self.blocks:
                through = partial(_through, [block])
                rows = self._gradient_checkpointing_func(through, rows, encoder_hidden_states)
        else:
            rows = _through(self.blocks, rows, encoder_hidden_states)
        return (images + self.proj_out(rows).unflatten(1, images.shape[2:]).permute(0, 3, 1, 2),)


class FusedGeglu(GEGLU):
    def forward(self, rows: Tensor) -> Tensor:
        return GatedGelu.apply(self.proj(rows))


class FusedNormAndSilu(nn.GroupNorm):
    def forward(self, images: Tensor) -> Tensor:
        return _normed(self, images, True)


def _is_plain_transformer(model: Any) -> bool:
    projections = (model.proj_in, model.proj_out)
    on_rows = model.use_linear_projection or {*map(type, projections)} <= {nn.Conv2d, OnPixels}
    has_plain_blocks = all(map(_is_plain_block, model.transformer_blocks))
    return on_rows and has_plain_blocks and type(model.norm) is nn.GroupNorm


def _is_plain_block(block: Any) -> bool:
    if type(block) is not BasicTransformerBlock or block.attn2 is None:
        return False
    norms = (block.norm1, block.norm2, block.norm3)
    extras = (
        block.only_cross_attention,
        block.pos_embed,
        block._chunk_size,
        hasattr(block, "fuser"),
    )
    return not any(extras) and all(type(x) is nn.LayerNorm and x.bias is not None for x in norms)


def project_time_once(unet: Any, derive: Callable[..., nn.Parameter], live: Container) -> None:
    """Give all of a U-Net's resnets their shifts in one product, unless their weights are live."""
    blocks: list[Any] = [x for x in unet.modules() if isinstance(x, FusedResnet | ResnetBlock2D)]
    is_usual = unet.time_embed_act is None and all(
        type(x) is FusedResnet and type(x.time) is nn.Linear and x.time.weight not in live
        for x in blocks
    )
    config = unet.config
    kinds = {*config.down_block_types, config.mid_block_type, *config.up_block_types}
    if not (is_usual and kinds <= SD_BLOCKS):  # others read the embedding in their attention
        return
    linear = nn.Linear(1, 1, device="meta")
    linear.weight = derive(lambda *x: torch.cat(x), *(x.time.weight for x in blocks))
    linear.bias = derive(
        lambda *x: torch.cat(x).view(2, -1).sum(0),
        *(x.time.bias for x in blocks),
        *(x.bias1 for x in blocks),
    )
    unet.time_embed_act = nn.Sequential(nn.SiLU(), linear)
    edges = pairwise(accumulate((len(x.bias1) for x in blocks), initial=0))
    for block, columns in zip(blocks, edges, strict=True):
        block.columns, block.time = slice(*columns), None


def fused(module: Any) -> nn.Module:
    """One module of a copy in its fused form, if it has one. The module is used up."""
    kind = type(module)
    if is_plain_resnet(module):
        return FusedResnet(module)
    if kind is Transformer2DModel and _is_plain_transformer(module):
        return FusedTransformer(module)
    if kind is GEGLU:
        module.__class__ = FusedGeglu
    elif type(getattr(module, "conv_norm_out", None)) is nn.GroupNorm and isinstance(
        module.conv_act, nn.SiLU
    ):
        module.conv_norm_out.__class__, module.conv_act = FusedNormAndSilu, nn.Identity()
    return module
