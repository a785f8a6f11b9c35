import gc
import json
import os
import shutil
import tempfile

# Before huggingface_hub reads it: tests keep their latents and features out of the user's cache.
os.environ["HF_ASSETS_CACHE"] = tempfile.mkdtemp(prefix="lcm_toolkit-tests-")
os.environ["HF_DATASETS_CACHE"] = os.environ["HF_ASSETS_CACHE"]
# Most tests compare bits and CPU tensors, so they must not pick up a GPU.
if not os.environ.get("TEST_CUDA"):
    os.environ.update(CUDA_VISIBLE_DEVICES="-1", TRITON_INTERPRET="1")

import diffusers
import hypothesis
import numpy as np
import pytest
import torch
import transformers
from mock_hub import MockHub
from PIL import Image
from safetensors.torch import save_file
from support import PROMPTS
lazy import open_clip

import lcm_toolkit
from benchmarks.random_models import random_pipeline
from lcm_toolkit.evaluation.report import write_report

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25)
hypothesis.settings.load_profile("seeded")
diffusers.utils.logging.disable_progress_bar()
transformers.utils.logging.disable_progress_bar()
torch.set_num_threads(1)


def pytest_collection_finish():
    gc.freeze()  # every run collects garbage, and the libraries' objects would make that slow


def pytest_runtest_logfinish():
    gc.collect()
    gc.freeze()  # likewise what this test imported


@pytest.fixture(autouse=True, scope="session")
def runs_without_charts():
    """They take as long as a tiny run's training. The reports of `evaluate` keep theirs."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            "lcm_toolkit.training.export.write_report",
            lambda folder, comparison, log, step: write_report(folder, comparison, (), step),
        )
        yield


def pytest_unconfigure():
    gc.unfreeze()
    shutil.rmtree(os.environ["HF_ASSETS_CACHE"], ignore_errors=True)


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("needs an NVIDIA GPU and TEST_CUDA=1")
    if item.get_closest_marker("slow") and not os.environ.get("SLOW"):
        pytest.skip("slow; set SLOW=1")
    if item.get_closest_marker("real_weights") and not os.environ.get("REAL_WEIGHTS"):
        pytest.skip("downloads real Stable Diffusion or CLIP weights; set REAL_WEIGHTS=1")


def pixel_pipeline(channels):
    torch.manual_seed(0)
    unet = diffusers.UNet2DModel(
        sample_size=8,
        in_channels=channels,
        out_channels=channels,
        block_out_channels=(16, 16),
        layers_per_block=1,
        down_block_types=("DownBlock2D", "AttnDownBlock2D"),
        up_block_types=("AttnUpBlock2D", "UpBlock2D"),
        norm_num_groups=4,
    )
    return diffusers.DDPMPipeline(unet, diffusers.DDPMScheduler())


@pytest.fixture(scope="session")
def teachers(tmp_path_factory):
    """Folders of tiny random teachers, by family."""
    root = tmp_path_factory.mktemp("teachers")
    pipelines = {
        "sd": random_pipeline("tiny-sd"),
        "sd-v": random_pipeline("tiny-sd", "v_prediction"),
        "sdxl": random_pipeline("tiny-sdxl"),
        "pixel": pixel_pipeline(3),
        "grey": pixel_pipeline(1),
    }
    for name, pipeline in pipelines.items():
        pipeline.save_pretrained(root / name)
    return {name: root / name for name in pipelines}


@pytest.fixture(scope="session")
def tiny_dino(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dino")
    config = transformers.Dinov2Config(
        hidden_size=16, num_hidden_layers=4, num_attention_heads=2, image_size=70, patch_size=14
    )
    torch.manual_seed(0)
    transformers.Dinov2Model(config).save_pretrained(folder)
    return folder


@pytest.fixture(scope="session")
def tiny_autoencoder(tmp_path_factory):
    folder, widths, depths = tmp_path_factory.mktemp("autoencoder"), (8, 8), (1, 1)
    torch.manual_seed(0)
    model = diffusers.AutoencoderTiny(
        encoder_block_out_channels=widths,
        decoder_block_out_channels=widths,
        num_encoder_blocks=depths,
        num_decoder_blocks=depths,
    )
    for weight in model.parameters():  # or what it is given would hardly show
        weight.data *= 2
    model.save_pretrained(folder)
    return folder


@pytest.fixture(scope="session")
def prompts_file(tmp_path_factory):
    path = tmp_path_factory.mktemp("prompts") / "prompts.txt"
    path.write_text("\n".join(PROMPTS))
    return path


@pytest.fixture
def images(tmp_path):
    """A folder of six captioned pictures."""
    folder = tmp_path / "images"
    folder.mkdir()
    generator = np.random.default_rng(0)
    for number, prompt in enumerate(PROMPTS):
        pixels = generator.integers(256, size=(16, 24, 3), dtype=np.uint8)
        Image.fromarray(pixels).save(folder / f"{number}.png")
        (folder / f"{number}.txt").write_text(prompt)
    return folder


@pytest.fixture(scope="session")
def class_folders(tmp_path_factory):
    folder, generator = tmp_path_factory.mktemp("classes"), np.random.default_rng(0)
    for name in ("cat", "dog"):
        (folder / name).mkdir()
        for number in range(6):
            pixels = generator.integers(256, size=(8, 8, 3), dtype=np.uint8)
            Image.fromarray(pixels).save(folder / name / f"{number}.png")
    return folder


@pytest.fixture(scope="session")
def quick(teachers, prompts_file, class_folders):
    """The settings of a run that takes a moment, from a teacher or from scratch."""
    preset = {"model": "unet-tiny", "resolution": 8, "batch_size": 8}
    starts = {name: {"teacher": folder, "data": prompts_file} for name, folder in teachers.items()}
    starts["pixel"]["data"] = None
    starts["scratch"] = preset | {"data": class_folders / "cat"}
    starts["classes"] = preset | {"data": class_folders}

    def settings(output, family="sd", **changes):
        return (
            {
                "output": output,
                "max_steps": 3,
                "batch_size": 4,
                "draw_steps": 2,
                "warmup_steps": 0,
                "learning_rate": 2e-4,
                "validate_every": 0,
            }
            | starts[family]
            | changes
        )

    return settings


@pytest.fixture(scope="session")
def quick_for(quick, tiny_dino):
    """The same for a given method: ADD needs a discriminator, and auto runs both its parts."""
    own = {"add": {"discriminator": tiny_dino}, "auto": {"finish_share": 0.8, "earliest_finish": 0}}
    return lambda method, *arguments, **changes: quick(*arguments, **own.get(method, {}) | changes)


@pytest.fixture(scope="session")
def students(quick_for, tmp_path_factory):
    """Finished runs by method and family, each trained once. Tests must not change them."""
    root = tmp_path_factory.mktemp("students")

    def student(method, family):
        lora = {"lora_rank": 4, "lora_alpha": 12} if method == "lcm-lora" else {}
        output = root / f"{method}-{family}"
        if not output.exists():
            lcm_toolkit.train(
                method, **quick_for(method, output, family, learning_rate=3e-3, **lora)
            )
        return output

    return student


@pytest.fixture
def hub(tmp_path):
    with MockHub(tmp_path / "hub-client") as server:
        yield server


@pytest.fixture
def own_hub(hub, monkeypatch):
    """The mock Hub, for this very process."""
    hub.serve_this_process(monkeypatch)
    return hub


@pytest.fixture
def tiny_clip(tmp_path):
    """The name of an open_clip model with random weights."""
    folder = tmp_path / "clip"
    tower = {"width": 64, "layers": 1}
    config = {
        "embed_dim": 8,
        "vision_cfg": tower | {"image_size": 32, "patch_size": 16},
        "text_cfg": tower | {"heads": 2},
    }
    folder.mkdir()
    (folder / "open_clip_config.json").write_text(json.dumps({"model_cfg": config}))
    save_file(open_clip.CLIP(**config).state_dict(), folder / "open_clip_model.safetensors")
    return f"local-dir:{folder}"
