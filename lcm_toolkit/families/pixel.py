"""Unconditional U-Nets on pixels, such as google/ddpm-cifar10-32."""

from lcm_toolkit.families.unet import UNetFamily
from lcm_toolkit.loaders.source import ModelSource
from lcm_toolkit.pipelines.pipeline_pixel import FewStepPipeline


class Pixel(UNetFamily):
    name = "pixel"
    pipeline_name = "DDPMPipeline"
    text_encoders = ()
    loads_lora_files = False
    custom_pipeline = FewStepPipeline

    @classmethod
    def recognises(cls, source: ModelSource) -> bool:
        return source.class_name("unet") == "UNet2DModel" and not source.has("vqvae")
