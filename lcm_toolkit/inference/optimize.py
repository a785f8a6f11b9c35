"""`lcm_toolkit.optimize`: the same pictures in less time."""

import copy
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import diffusers
import torch
from diffusers.models.autoencoders.vae import DecoderOutput
from diffusers.models.unets.unet_2d_condition import UNet2DConditionOutput
from torch import Tensor

from lcm_toolkit.errors import ToolkitError, first_line
from lcm_toolkit.inference.direct_call import call_directly, is_direct
from lcm_toolkit.inference.engine import Derived, FastDecoder, FastUNet, Sampler, overflows_fp16
from lcm_toolkit.pipelines.few_step import (
    FewStepMixin,
    by_keyword,
    raise_if_non_finite,
    student_call,
)
from lcm_toolkit.runtime.attention import kernel_for
from lcm_toolkit.runtime.graphs import Replayed, room_for_regions

TINY_DECODERS = {False: "madebyollin/taesd", True: "madebyollin/taesdxl"}
# The U-Net arguments that its twin honours. Any other one sends that call to the original.
TWIN_ARGUMENTS = {
    *("encoder_hidden_states", "timestep_cond", "added_cond_kwargs"),
    *("down_block_additional_residuals", "mid_block_additional_residual"),
}


def optimize(
    pipe: Any,
    *,
    compile: bool = True,
    attention: str = "auto",
    tiny_decoder: bool | str | Path = False,
) -> Any:
    """Return a faster pipeline that shares `pipe`'s models and takes the same arguments.

    The first call compiles Triton kernels on a GPU; on a CPU, each new size or batch goes through
    torch.compile. `compile=False` skips both and needs no compiler. `attention` is auto, sdpa or
    xformers. `tiny_decoder` (True, a Hub id or a folder) decodes with an `AutoencoderTiny`, which
    is far faster and changes fine detail.
    """
    if not isinstance(getattr(pipe, "unet", None), diffusers.UNet2DConditionModel) or not hasattr(
        pipe, "text_encoder"
    ):
        raise ToolkitError("optimize takes an SD or SDXL pipeline whose U-Net is not yet compiled.")
    kernel_for(pipe.unet, attention, pipe.unet.device, pipe.unet.dtype)
    is_xl = hasattr(pipe, "text_encoder_2")
    tiny = TINY_DECODERS[is_xl] if tiny_decoder is True else tiny_decoder
    fast = copy.copy(pipe)
    if not isinstance(fast, Optimized):
        original = type(pipe)  # its name stays, because `save_pretrained` writes it
        fast.__class__ = type(
            original.__name__, (Optimized, original), {"unoptimized_class": original}
        )
    fast._engine = Engine(compile, attention, is_xl, _load_tiny(tiny) if tiny else None)
    return fast


def _load_tiny(name: str | Path) -> Any:
    try:
        return diffusers.AutoencoderTiny.from_pretrained(name).eval()
    except OSError as error:
        raise ToolkitError(f"Cannot load the tiny decoder {name}: {first_line(error)}.") from error


class Engine:
    def __init__(self, compiled: bool, attention: str, is_xl: bool, tiny: Any) -> None:
        self.is_xl, self.tiny = is_xl, tiny
        self._unet = Derived(partial(FastUNet, attention=attention, compiled=compiled))
        self._decoder = Derived(partial(FastDecoder, compiled=compiled, widen=is_xl and not tiny))
        self._text = {
            name: Derived(lambda encoder: Replayed(encoder.forward, encoder.device))
            for name in ("text_encoder", "text_encoder_2")
        }
        self._sampler: Sampler | None = None

    def decoder(self, pipe: Any) -> FastDecoder:
        if self.tiny and (self.tiny.device, self.tiny.dtype) != (pipe.unet.device, pipe.unet.dtype):
            self.tiny.to(pipe.unet.device, pipe.unet.dtype)
        return self._decoder.of(self.tiny or pipe.vae)

    def sampler(self, pipe: Any) -> Sampler:
        scale = (self.tiny or pipe.vae).config.scaling_factor
        parts = (self._unet.of(pipe.unet), self.decoder(pipe), pipe.scheduler.config, scale)
        if self._sampler is None or self._sampler.parts != parts:
            self._sampler = Sampler(*parts)
        return self._sampler

    @contextmanager
    def text_replayed(self, pipe: Any) -> Iterator[None]:
        with ExitStack() as patches:
            for name, derived in self._text.items():
                encoder = getattr(pipe, name, None)
                if encoder is not None and encoder.device.type == "cuda":
                    patches.enter_context(_replaced(encoder, "forward", derived.of(encoder)))
            yield

    @contextmanager
    def twins_in_place(self, pipe: Any) -> Iterator[None]:
        """Let the pipeline's own loop run, on the fast networks."""
        with ExitStack() as patches:
            if pipe.unet.encoder_hid_proj is None:  # an IP-Adapter changes what the text is
                forward = partial(_unet_call, self._unet.of(pipe.unet), pipe.unet.forward)
                patches.enter_context(_replaced(pipe.unet, "forward", forward))
            # Stock SDXL converts such a VAE to fp32 and back, which would outdate its twin.
            if self.tiny or not (self.is_xl and overflows_fp16(pipe.vae)):
                scale = (
                    pipe.vae.config.scaling_factor / (self.tiny or pipe.vae).config.scaling_factor
                )
                decode = partial(_decode_call, self.decoder(pipe), scale)
                patches.enter_context(_replaced(pipe.vae, "decode", decode))
            yield


class Optimized:
    unoptimized_class: Any
    _engine: Engine

    @torch.no_grad()
    def __call__(self: Any, *args: Any, **kwargs: Any) -> Any:
        stock_call = super().__call__  # type: ignore[misc]
        if any(map(_is_offloaded, vars(self).values())):
            raise ToolkitError("An optimised pipeline cannot be offloaded; call the original.")
        arguments = by_keyword(self.unoptimized_class, args, kwargs)
        if isinstance(self, FewStepMixin):
            arguments = self.student_arguments(**arguments)
            stock_call = super(FewStepMixin, self).__call__  # type: ignore[misc]
        with room_for_regions():
            if is_direct(self, self.unoptimized_class, arguments):
                with self._engine.text_replayed(self):
                    return call_directly(self, self._engine.sampler(self), arguments)
            with self._engine.twins_in_place(self), student_call(self):
                return stock_call(**arguments)


def _is_offloaded(component: Any) -> bool:
    """Both offloading and `device_map` work by wrapping a model's forward."""
    return isinstance(component, torch.nn.Module) and "forward" in vars(component)


@contextmanager
def _replaced(owner: Any, method: str, replacement: Any) -> Iterator[None]:
    vars(owner)[method] = replacement
    try:
        yield
    finally:
        del vars(owner)[method]


def _unet_call(
    fast: FastUNet, original: Any, sample: Tensor, timestep: Any, *args: Any, **kwargs: Any
) -> Any:
    given = {
        name: value for name, value in kwargs.items() if value is not None and name != "return_dict"
    }
    if args or not given.keys() <= TWIN_ARGUMENTS:
        return original(sample, timestep, *args, **kwargs)
    result = fast.step(sample, torch.as_tensor(timestep), **given)
    return UNet2DConditionOutput(result) if kwargs.get("return_dict", True) else (result,)


def _decode_call(
    fast: FastDecoder,
    scale: float,
    latents: Tensor,
    return_dict: bool = True,
    generator: Any = None,
) -> Any:
    pixels = fast.decode(latents * scale).to(latents.dtype).contiguous()
    raise_if_non_finite("VAE decoder", bool(pixels.isfinite().all()))
    return DecoderOutput(pixels) if return_dict else (pixels,)
