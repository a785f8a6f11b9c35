"""Image-to-image over a run of frames, where successive frames' steps share one U-Net call.

With n steps the batch has n slots, from the noisiest. At each tick new frames enter the first,
every slot takes its step and moves on by one, and the last is decoded.
"""

from collections import deque
from functools import lru_cache
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch
from diffusers import AutoencoderTiny, ControlNetModel
from diffusers.utils.torch_utils import randn_tensor
from PIL import Image
from torch import Tensor
from torch.utils import _pytree as pytree

from lcm_toolkit.diffusion.randomness import send
from lcm_toolkit.diffusion.samplers import consistency_output
from lcm_toolkit.diffusion.schedule import lcm_schedule
from lcm_toolkit.errors import ToolkitError
from lcm_toolkit.pipelines.few_step import (
    call_signature,
    exclusive,
    raise_if_non_finite,
    stock_class,
)
from lcm_toolkit.pipelines.scheduling_few_step import start_part_way
from lcm_toolkit.pipelines.scheduling_flow_map import per_sample
from lcm_toolkit.runtime.graphs import Replayed, room_for_regions
from lcm_toolkit.runtime.rewrites.direct_call import conditions_for, has_plain_steps
from lcm_toolkit.runtime.rewrites.fast_networks import Derived, FastAutoencoder, FastUNet, to_uint8
from lcm_toolkit.settings import StreamSettings

type Results = list[tuple[int, Image.Image]]


class Frame(NamedTuple):
    index: int  # type: ignore[assignment]
    prompt: str
    image: Image.Image
    control: Image.Image


def frame_processor(pipe: Any, size: tuple[int, int], settings: StreamSettings) -> Any:
    """It takes the frames of one tick, and returns those that are finished."""
    one_by_one, engine = OneByOne(pipe, settings), pipe._engine
    controlnet = getattr(pipe, "controlnet", None)
    is_usual = controlnet is None or (
        isinstance(controlnet, ControlNetModel) and not controlnet.config.global_pool_conditions
    )
    if not (is_usual and has_plain_steps(pipe)) or pipe.scheduler.config.clip_sample:
        return one_by_one
    with exclusive(pipe):
        unet = engine.unet.of(pipe.unet)
        vae = Derived(lambda x: FastAutoencoder(x, engine.compiled, engine.is_xl, encodes=True)).of(
            pipe.vae
        )
        guide = controlnet and Derived(engine.fast_unet).of(controlnet)
    if unet is None or vae is None or (controlnet and guide is None):
        return one_by_one
    return Staggered(pipe, unet, vae, guide, size, settings, one_by_one.arguments)


class OneByOne:
    """For what has no fast form or needs its own scheduler: the pipeline's call, for each frame."""

    is_busy = False

    def __init__(self, pipe: Any, settings: StreamSettings) -> None:
        self.pipe, self.seed = pipe, settings.seed
        names = {
            "strength",
            "num_inference_steps",
            "guidance_scale",
            "controlnet_conditioning_scale",
        }
        self.arguments = settings.model_dump(include=names, exclude_none=True)

    def __call__(self, frames: list[Frame]) -> Results:
        return [(frame.index, self._redrawn(frame)) for frame in frames]

    def _redrawn(self, frame: Frame) -> Image.Image:
        arguments = self.arguments | {"generator": torch.Generator().manual_seed(self.seed)}
        if controlnet := getattr(self.pipe, "controlnet", None):
            nets = getattr(controlnet, "nets", None)
            arguments["control_image"] = [frame.control] * len(nets) if nets else frame.control
        return self.pipe(frame.prompt, image=frame.image, **arguments).images[0]


class Staggered:
    def __init__(
        self,
        pipe: Any,
        unet: FastUNet,
        vae: FastAutoencoder,
        controlnet: FastUNet | None,
        size: tuple[int, int],
        settings: StreamSettings,
        arguments: dict[str, Any],
    ) -> None:
        self.pipe, self.unet, self.vae, self.controlnet = pipe, unet, vae, controlnet
        self.count, self.device, (width, height) = settings.batch_size, unet.device, size
        try:
            call = pipe.stock_arguments(**arguments)
        except ValueError as error:
            raise ToolkitError(str(error)) from error
        scale = pipe._embedded_guidance or call["guidance_scale"]
        self._call = {"height": height, "width": width, "guidance_scale": scale}
        if controlnet:
            usual = call_signature(stock_class(type(pipe)).__call__).parameters
            name = "controlnet_conditioning_scale"
            self._control_scale = arguments.get(name, usual[name].default)
        self._conditions = lru_cache(4)(self._encoded)

        self.schedule = lcm_schedule(pipe.scheduler)
        start_part_way(pipe.scheduler, call["num_inference_steps"], settings.strength, "cpu")
        timesteps, levels = pipe.scheduler.timesteps, self.schedule.levels
        times = torch.cat([levels[timesteps], levels.new_zeros(1)])
        self.timesteps, self.t, self.end = (
            x.repeat_interleave(self.count).to(self.device)
            for x in (timesteps, times[:-1], times[1:])
        )
        shape = (
            1,
            pipe.unet.config.in_channels,
            *(x // pipe.vae_scale_factor for x in (height, width)),
        )
        self.posterior_noise, self.noises = self._seeded_noises(
            shape, len(timesteps), settings.seed
        )

        self.encode, self.step, self.decode = (
            Replayed(x, self.device) for x in (self._encode, self._step, self._decode)
        )
        # Each slot's frames, and the rows of all slots.
        self.slots: deque[list[Frame]] = deque([[]] * len(timesteps), len(timesteps))
        self.rows: Any = None
        self._copying: tuple[list[Frame], Any, Any] | None = None

    def _seeded_noises(self, shape: tuple[int, ...], steps: int, seed: int) -> tuple[Any, Tensor]:
        """What the pipeline's own call takes from the seed, in the same order and types."""
        generator, vae, dtype = torch.Generator().manual_seed(seed), self.pipe.vae, self.unet.dtype
        is_upcast = self.pipe._engine.is_xl and vae.config.force_upcast
        posterior = None
        if not isinstance(vae, AutoencoderTiny):
            posterior = randn_tensor(
                shape, generator, self.device, torch.float32 if is_upcast else dtype
            )
        noises = [randn_tensor(shape, generator, self.device, dtype) for _ in range(steps)]
        return posterior, torch.cat(noises).float().repeat_interleave(self.count, dim=0)

    def _encoded(self, prompt: str) -> dict[str, Any]:
        call = SimpleNamespace(prompt=prompt, num_images_per_prompt=1, **self._call)
        return conditions_for(self.pipe, call, self.device)

    @property
    def is_busy(self) -> bool:
        return bool(self._copying) or any(list(self.slots)[:-1])

    @torch.no_grad()
    def __call__(self, frames: list[Frame]) -> Results:
        earlier, self._copying = self._copying, None
        self.slots.appendleft(frames)
        if any(self.slots):
            with exclusive(self.pipe), room_for_regions():
                self._tick(frames)
        # On a GPU, this tick runs while the host turns the one before into images.
        if self.device.type != "cuda":
            earlier, self._copying = self._copying, None
        return self._finished(*earlier) if earlier else []

    def _tick(self, frames: list[Frame]) -> None:
        if frames:
            self._entering = self._rows_of(frames + frames[-1:] * (self.count - len(frames)))
        # An empty slot holds the latest frames again, whose results are ignored.
        slots, count = len(self.slots), self.count
        self.rows = self.rows or pytree.tree_map(lambda x: torch.cat([x] * slots), self._entering)
        self.rows = pytree.tree_map(
            lambda x, y: torch.cat([x, y[:-count]]), self._entering, self.rows
        )
        self.rows["x"] = self.step(self.rows)
        if self.slots[-1]:
            is_checked = getattr(self.pipe, "safety_checker", None) is not None
            outputs = self.decode(self.rows["x"][-count:], is_checked)
            copies = [x.to("cpu", non_blocking=True) for x in outputs]
            event = (
                torch.cuda.current_stream(self.device).record_event()
                if outputs[0].is_cuda
                else None
            )
            self._copying = self.slots[-1], copies, event

    def _rows_of(self, frames: list[Frame]) -> dict[str, Any]:
        def sent(images: list[Image.Image]) -> Tensor:
            return send(torch.from_numpy(np.stack(images)), self.device).permute(0, 3, 1, 2)

        conditions = [self._conditions(frame.prompt) for frame in frames]
        rows = pytree.tree_map(lambda *x: torch.cat(x), *conditions)
        rows["x"] = self.encode(sent([frame.image for frame in frames]))
        return rows | ({"control": sent([x.control for x in frames])} if self.controlnet else {})

    def _encode(self, images: Tensor) -> Tensor:
        encoded = self.vae.network.encode(
            (images / 127.5 - 1).to(self.vae.dtype), return_dict=False
        )[0]
        if self.posterior_noise is not None:
            encoded = encoded.mean + encoded.std * self.posterior_noise
        clean = encoded.float() * self.pipe.vae.config.scaling_factor
        return self.schedule.path.mix(clean, self.noises[: self.count], self.t[: self.count])

    def _step(self, rows: dict[str, Any]) -> Tensor:
        conditions = dict(rows)
        x, control = conditions.pop("x"), conditions.pop("control", None)
        text, inputs = conditions["encoder_hidden_states"], x.to(self.unet.dtype)
        if self.controlnet:
            shared = {k: v for k, v in conditions.items() if k != "timestep_cond"}
            down, middle = self.controlnet.network(
                inputs,
                self.timesteps,
                controlnet_cond=(control / 255).to(inputs.dtype),
                conditioning_scale=self._control_scale,
                return_dict=False,
                **shared,
            )
            conditions |= {
                "down_block_additional_residuals": down,
                "mid_block_additional_residual": middle,
            }
        self.unet.read_text(text)
        output = self.unet(inputs, self.timesteps, **conditions).float()
        clean = self.schedule.parameterization.split(output, x, self.t)[0]
        clean = consistency_output(clean, x, per_sample(self.timesteps, x))
        # The last slot ends at time 0, where no noise is added.
        return self.schedule.path.mix(clean, self.noises.roll(-self.count, 0), self.end)

    def _decode(self, latents: Tensor, as_pixels: bool) -> tuple[Tensor, Tensor]:
        pixels = self.vae(latents / self.pipe.vae.config.scaling_factor)
        finite = torch.stack([stage.isfinite().all() for stage in (latents, pixels)])
        return (pixels if as_pixels else to_uint8(pixels)).contiguous(), finite

    def _finished(self, frames: list[Frame], copies: list[Tensor], event: Any) -> Results:
        if event:
            event.synchronize()
        images, finite = copies
        for stage, is_finite in zip(
            ("U-Net or an encoder", "VAE decoder"), finite.tolist(), strict=True
        ):
            raise_if_non_finite(stage, is_finite)
        if images.is_floating_point():
            images, flagged = self.pipe.run_safety_checker(images, self.device, self.unet.dtype)
            results = self.pipe.image_processor.postprocess(images, "pil", [not x for x in flagged])
        else:
            results = [Image.fromarray(image) for image in images.numpy()]
        return [(frame.index, image) for frame, image in zip(frames, results, strict=False)]
