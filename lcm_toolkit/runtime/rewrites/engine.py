"""Running an SD or SDXL pipeline on the fast forms of its networks."""

import copy
import threading
from collections.abc import Callable, Iterator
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
from lcm_toolkit.pipelines.few_step import raise_if_non_finite, student_call
from lcm_toolkit.runtime.attention import kernel_for
from lcm_toolkit.runtime.rewrites.direct_call import call_directly, is_direct
from lcm_toolkit.runtime.rewrites.fast_networks import (
    Derived,
    FastAutoencoder,
    FastTextEncoder,
    FastUNet,
    Sampler,
    overflows_fp16,
)

TINY_DECODERS = {False: "madebyollin/taesd", True: "madebyollin/taesdxl"}
# The U-Net arguments that its fast form honours. Any other one sends that call to the original.
FAST_ARGUMENTS = {
    *("encoder_hidden_states", "timestep_cond", "added_cond_kwargs"),
    *("down_block_additional_residuals", "mid_block_additional_residual"),
}


class Engine:
    """Runs each network in its fast form where that is exact, and as itself otherwise."""

    def __init__(self, pipe: Any, compiled: bool, attention: str, tiny: bool | str | Path) -> None:
        has_unet = isinstance(getattr(pipe, "unet", None), diffusers.UNet2DConditionModel)
        if not (has_unet and hasattr(pipe, "text_encoder")):
            raise ToolkitError(
                "optimize takes an SD or SDXL pipeline whose U-Net is not yet compiled."
            )
        kernel_for(pipe.unet, attention, pipe._execution_device, pipe.unet.dtype)
        self.is_xl = is_xl = hasattr(pipe, "text_encoder_2")
        self.compiled, self.tiny = compiled, load_tiny(tiny, is_xl) if tiny else None
        self.fast_unet = partial(FastUNet, attention=attention, compiled=compiled)
        self.unet = Derived(self.fast_unet)
        self._decoder = Derived(partial(FastAutoencoder, compiled=compiled, widen=is_xl))
        self._text = {name: Derived(FastTextEncoder) for name in ("text_encoder", "text_encoder_2")}
        self._sampler: Sampler | None = None

    def sibling(self) -> Engine:
        """For another pipeline on the same U-Net, whose fast form they then share."""
        other = copy.copy(self)
        other.tiny, other._sampler, other._decoder = None, None, self._decoder.fresh()
        return other

    def run(self, pipe: Any, call: Callable, arguments: dict[str, Any]) -> Any:
        if is_direct(pipe, arguments) and (sampler := self._sampler_for(pipe)):
            with self._text_replayed(pipe):
                return call_directly(pipe, sampler, arguments)
        with ExitStack() as patches:

            def patch() -> None:
                patches.enter_context(self._fast_in_place(pipe))
                patches.enter_context(student_call(pipe))

            def between_steps(callback: Callable, *values: Any) -> Any:
                """A callback sees the pipeline as it is, and may change it."""
                patches.close()
                result = callback(*values)
                patch()
                return result

            callbacks = {
                k: arguments[k] for k in ("callback", "callback_on_step_end") if arguments.get(k)
            }
            wrapped: dict[str, Any] = {k: partial(between_steps, x) for k, x in callbacks.items()}
            if names := getattr(callbacks.get("callback_on_step_end"), "tensor_inputs", None):
                wrapped["callback_on_step_end_tensor_inputs"] = names
            patch()
            return call(**arguments | wrapped)

    def _fast_networks(self, pipe: Any) -> tuple[FastUNet | None, FastAutoencoder | None]:
        unet = self.unet.of(pipe.unet)
        if self.tiny:
            place = (unet.device, unet.dtype) if unet else (pipe._execution_device, pipe.unet.dtype)
            if (self.tiny.device, self.tiny.dtype) != place:
                torch.nn.Module.to(self.tiny, *place)  # diffusers' own warns for nothing
        networks = unet, self._decoder.of(self.tiny or pipe.vae)
        if self._sampler and self._sampler.networks != networks:
            self._sampler = None  # it holds the old copies' memory
        return networks

    def _sampler_for(self, pipe: Any) -> Sampler | None:
        unet, decoder = self._fast_networks(pipe)
        scale = (self.tiny or pipe.vae).config.scaling_factor
        if unet is None or decoder is None or unet.device != decoder.device:
            return None
        if not (self._sampler and self._sampler.follows(pipe.scheduler, scale)):
            self._sampler = Sampler(unet, decoder, pipe.scheduler, scale)
        return self._sampler

    @contextmanager
    def _text_replayed(self, pipe: Any) -> Iterator[None]:
        with ExitStack() as patches:
            for name, derived in self._text.items():
                encoder = getattr(pipe, name, None)
                if encoder and encoder.device.type == "cuda" and (fast := derived.of(encoder)):
                    patches.enter_context(_replaced(encoder, "forward", fast.forward))
            yield

    @contextmanager
    def _fast_in_place(self, pipe: Any) -> Iterator[None]:
        """Let the pipeline's own loop run, on the fast networks."""
        unet, decoder = self._fast_networks(pipe)
        with ExitStack() as patches:
            if unet and pipe.unet.encoder_hid_proj is None:  # it changes what the text is
                forward = partial(_unet_call, unet, pipe.unet.forward)
                patches.enter_context(_replaced(pipe.unet, "forward", forward))
            # Stock SDXL converts such a VAE to fp32 and back, which would outdate its copy.
            if self.tiny or (decoder and not (self.is_xl and overflows_fp16(pipe.vae))):
                vae = self.tiny or pipe.vae
                scale = pipe.vae.config.scaling_factor / vae.config.scaling_factor
                decode = decoder.decode if decoder else lambda x: vae.decode(x.to(vae.dtype)).sample
                patches.enter_context(
                    _replaced(pipe.vae, "decode", partial(_decode_call, decode, scale))
                )
            yield


@contextmanager
def _replaced(owner: Any, method: str, replacement: Callable) -> Iterator[None]:
    """For this thread only: another may be running a stock pipeline on the same model."""
    thread, original, own = threading.get_ident(), getattr(owner, method), method in vars(owner)

    def dispatch(*args: Any, **kwargs: Any) -> Any:
        return (replacement if threading.get_ident() == thread else original)(*args, **kwargs)

    vars(owner)[method] = dispatch
    try:
        yield
    finally:
        if own:
            vars(owner)[method] = original
        else:
            del vars(owner)[method]


def _unet_call(
    fast: FastUNet, original: Any, sample: Tensor, timestep: Any, *args: Any, **kwargs: Any
) -> Any:
    given = {
        name: value for name, value in kwargs.items() if value is not None and name != "return_dict"
    }
    if args or not given.keys() <= FAST_ARGUMENTS:
        return original(sample, timestep, *args, **kwargs)
    result = fast.step(sample, torch.as_tensor(timestep), **given)
    return UNet2DConditionOutput(result) if kwargs.get("return_dict", True) else (result,)


def _decode_call(
    decode: Callable, scale: float, latents: Tensor, return_dict: bool = True, generator: Any = None
) -> Any:
    pixels = decode(latents * scale).to(latents.dtype).contiguous()
    raise_if_non_finite("VAE decoder", bool(pixels.isfinite().all()))
    return DecoderOutput(pixels) if return_dict else (pixels,)


def load_tiny(name: bool | str | Path, is_xl: bool, dtype: torch.dtype | None = None) -> Any:
    name = TINY_DECODERS[is_xl] if name is True else name
    try:
        return diffusers.AutoencoderTiny.from_pretrained(name, dtype=dtype).eval()
    except OSError as error:
        raise ToolkitError(f"Cannot load the tiny decoder {name}: {first_line(error)}.") from error
