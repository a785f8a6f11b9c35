"""The model families. Each is one file, and nothing outside it knows its architecture."""

from lcm_toolkit.errors import ToolkitError
from lcm_toolkit.families.base import Condition, Family
from lcm_toolkit.families.flux import Flux
from lcm_toolkit.families.flux2 import Flux2Klein
from lcm_toolkit.families.pixel import Pixel
from lcm_toolkit.families.qwen_image import QwenImage
from lcm_toolkit.families.scratch_unet import ScratchUNet
from lcm_toolkit.families.sd import StableDiffusion
from lcm_toolkit.families.sd3 import StableDiffusion3
from lcm_toolkit.families.sdxl import StableDiffusionXL
from lcm_toolkit.families.sit import ScratchSiT
from lcm_toolkit.families.z_image import ZImage
from lcm_toolkit.loaders.source import ModelSource

__all__ = ["FAMILIES", "Condition", "Family", "family_class_of", "family_of", "register"]

# The first that recognises a model is its family.
FAMILIES: list[type[Family]] = [
    *(ScratchSiT, ScratchUNet, Pixel, StableDiffusionXL, StableDiffusion),
    *(StableDiffusion3, Flux2Klein, ZImage, Flux, QwenImage),
]


def register[F: type[Family]](family: F) -> F:
    """A class decorator that adds a family."""
    FAMILIES.insert(0, family)
    return family


def family_class_of(source: ModelSource) -> type[Family]:
    if found := next((family for family in FAMILIES if family.recognises(source)), None):
        return found
    raise ToolkitError(
        f"{source.name} is a {source.index.get('_class_name')}; the supported models are SD1.x, "
        "SD2.x, SDXL base, SD3, SD3.5, FLUX.1-dev, FLUX.2 klein, Z-Image, Qwen-Image, "
        "unconditional pixel U-Nets, and those trained here from scratch."
    )


def family_of(source: ModelSource) -> Family:
    return family_class_of(source)(source)
