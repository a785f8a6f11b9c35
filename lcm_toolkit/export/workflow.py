"""A ComfyUI workflow for a student, in the format that ComfyUI's API and its window both open."""

import json
from pathlib import Path
from typing import Any

from lcm_toolkit.console import say
from lcm_toolkit.families import Family
from lcm_toolkit.files import write_text
from lcm_toolkit.loaders.source import LORA_FILE

type Link = list[str | int]

WORKFLOW_FILE = "comfyui_workflow.json"
# What a whole student's folder must be exported as, since ComfyUI has no guidance input.
CHECKPOINT_FILE = "student.safetensors"
PROMPT = "a lighthouse at dawn"
# The single files that these repositories hold.
KNOWN_FILES = {
    "stable-diffusion-v1-5": "v1-5-pruned-emaonly.safetensors",
    "stable-diffusion-2-1": "v2-1_768-ema-pruned.safetensors",
    "stable-diffusion-xl-base-1.0": "sd_xl_base_1.0.safetensors",
}
PREDICTIONS = {"epsilon": "eps", "v_prediction": "v_prediction", "sample": "x0"}
# ComfyUI has no TCD sampler. Without noise, that is Euler's; with all of it, LCM's.
SAMPLERS = {None: "lcm", "euler-ancestral": "euler_ancestral"}
UNDISTILLED = {"steps": 25, "sampler": "euler", "true_cfg_scale": 7.5}


class Graph(dict[str, Any]):
    def add(self, node: str, title: str | None = None, **inputs: Any) -> list[Link]:
        """Returns links to the node's outputs."""
        key = str(len(self) + 1)
        self[key] = {"class_type": node, "inputs": inputs, "_meta": {"title": title or node}}
        return [[key, slot] for slot in range(3)]


def workflow_path(weights: Path) -> Path:
    """In an export's folder, or beside its one file."""
    return weights / WORKFLOW_FILE if weights.is_dir() else weights.with_suffix(".comfyui.json")


def write_workflow(family: Family, manifest: dict[str, Any], weights: Path, as_lora: bool) -> None:
    if not family.has_single_files:
        return
    if "first_timestep" in (sampling := manifest.get("sampling", UNDISTILLED)):
        say("No workflow is written: ComfyUI's usual nodes cannot start where this model does.")
        return
    usual = LORA_FILE if as_lora else CHECKPOINT_FILE
    graph = _workflow(family, sampling, usual if weights.is_dir() else weights.name, as_lora)
    write_text(workflow_path(weights), json.dumps(graph, indent=2) + "\n")


def _workflow(family: Family, sampling: dict[str, Any], file: str, as_lora: bool) -> Graph:
    graph = Graph()
    if as_lora:
        model, clip, vae = _teacher(graph, family.source)
        model = graph.add("LoraLoaderModelOnly", model=model, lora_name=file, strength_model=1.0)[0]
    else:
        model, clip, vae = graph.add("CheckpointLoaderSimple", ckpt_name=file)
    model, sigmas = _schedule(graph, family, sampling, model)
    side = sampling.get("resolution", family.native_resolution)
    name = "lcm" if sampling.get("eta") == 1 else SAMPLERS.get(sampling.get("sampler"), "euler")
    latents = graph.add(
        "SamplerCustom",
        model=model,
        add_noise=True,
        noise_seed=0,
        cfg=sampling.get("true_cfg_scale", 1.0),
        positive=graph.add("CLIPTextEncode", "Prompt", clip=clip, text=PROMPT)[0],
        negative=graph.add("CLIPTextEncode", "Negative prompt", clip=clip, text="")[0],
        sampler=graph.add("KSamplerSelect", sampler_name=name)[0],
        sigmas=sigmas,
        latent_image=graph.add("EmptyLatentImage", width=side, height=side, batch_size=1)[0],
    )[0]
    images = graph.add("VAEDecode", samples=latents, vae=vae)[0]
    graph.add("SaveImage", images=images, filename_prefix="lcm_toolkit")
    return graph


def _teacher(graph: Graph, source: Any) -> list[Link]:
    settings = source.settings
    model, clip, vae = graph.add("CheckpointLoaderSimple", ckpt_name=_file_name(settings.teacher))
    for style, weight in zip(settings.style_lora, settings.style_weights, strict=True):
        strengths = {"strength_model": weight, "strength_clip": weight}
        inputs = {"model": model, "clip": clip, "lora_name": _file_name(style)} | strengths
        model, clip, _ = graph.add("LoraLoader", "Style", **inputs)
    if source.skipped_layers:
        clip = graph.add("CLIPSetLastLayer", clip=clip, stop_at_clip_layer=-settings.clip_skip)[0]
    if settings.vae:
        vae = graph.add("VAELoader", vae_name=_file_name(settings.vae))[0]
    return [model, clip, vae]


def _file_name(location: str) -> str:
    path = Path(location)
    name = path.parent.name if path.name == LORA_FILE else path.name
    return KNOWN_FILES.get(name, f"{name.removesuffix('.safetensors')}.safetensors")


def _schedule(graph: Graph, family: Family, sampling: dict[str, Any], model: Link) -> list[Link]:
    """The `lcm` node has LCM's 50 timesteps but assumes epsilon, so others only take its sigmas."""
    config = family.schedule.config

    def patched(kind: str, title: str) -> Link:
        inputs = {"model": model, "sampling": kind, "zsnr": config["rescale_betas_zero_snr"]}
        return graph.add("ModelSamplingDiscrete", title, **inputs)[0]

    prediction = PREDICTIONS[sampling.get("prediction_type", config["prediction_type"])]
    on_grid = (
        sampling.get("sampler") in (None, "tcd") and "original_inference_steps" not in sampling
    )
    if on_grid and prediction == "eps":
        sampled = timed = patched("lcm", "LCM sampling")
    else:
        sampled = patched(prediction, "Prediction type")
        timed = patched("lcm", "LCM timesteps") if on_grid else sampled
    options = {"scheduler": "simple", "steps": sampling.get("steps", 4), "denoise": 1.0}
    return [sampled, graph.add("BasicScheduler", model=timed, **options)[0]]
