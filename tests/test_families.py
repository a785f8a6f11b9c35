"""A family that is added from one file of its own, and what every family may rely on."""

import runpy

import pytest
import torch
from diffusers import (
    AutoencoderKL,
    DiffusionPipeline,
    FlowMatchEulerDiscreteScheduler,
    Lumina2Pipeline,
    Lumina2Transformer2DModel,
)
from support import ROOT, build, export, generated, last_checkpoint, seeded
from torch import nn
from transformers import Gemma2Config, Gemma2Model

from benchmarks.random_models import byte_tokenizer, random_pipeline
from lcm_toolkit import ToolkitError, evaluate, load, train
from lcm_toolkit.families import FAMILIES
from lcm_toolkit.files import read_json
from lcm_toolkit.runtime.rewrites.fuser import Fuser
from lcm_toolkit.runtime.sharing import frozen_copy

UNEVEN = ["a", "a tall tree at night"]


@pytest.fixture(scope="module")
def teacher(tmp_path_factory):
    """A toy Lumina 2, while examples/own_family.py is in force."""
    torch.manual_seed(0)
    tokenizer, folder = byte_tokenizer(), tmp_path_factory.mktemp("lumina")
    transformer = Lumina2Transformer2DModel(
        sample_size=4,
        in_channels=4,
        hidden_size=24,
        num_layers=2,
        num_refiner_layers=1,
        num_attention_heads=2,
        num_kv_heads=1,
        multiple_of=16,
        axes_dim_rope=(4, 4, 4),
        cap_feat_dim=8,
    )
    vae = AutoencoderKL(
        down_block_types=("DownEncoderBlock2D",) * 4,
        up_block_types=("UpDecoderBlock2D",) * 4,
        block_out_channels=(4,) * 4,
        norm_num_groups=2,
        shift_factor=0.1,
    )
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 4}
    text = Gemma2Config(
        vocab_size=len(tokenizer), hidden_size=8, intermediate_size=8, num_hidden_layers=2, **heads
    )
    scheduler = FlowMatchEulerDiscreteScheduler(shift=3.0)
    Lumina2Pipeline(transformer, scheduler, vae, Gemma2Model(text), tokenizer).save_pretrained(
        folder
    )
    family = runpy.run_path(str(ROOT / "examples" / "own_family.py"))["Lumina2"]
    yield folder
    FAMILIES.remove(family)


def noises_of(count):
    generator = seeded()
    return torch.stack([torch.randn(count, 4, 4, 4, generator=generator) for _ in range(4)])


def test_its_guided_teacher_is_the_stock_pipelines(quick, teacher, tmp_path):
    method, encoder = build("lcm-lora", **quick(tmp_path, teacher=teacher))
    condition, denoiser = encoder.condition(UNEVEN), method.networks.teacher
    assert not condition["mask"].all()
    found = denoiser.sample(noises_of(2), condition, denoiser.schedule.grid(5))
    call = {"num_inference_steps": 5, "cfg_normalization": False, "output_type": "latent"}
    stock = DiffusionPipeline.from_pretrained(teacher)
    torch.testing.assert_close(found, stock(UNEVEN, generator=seeded(), **call).images)


@pytest.mark.parametrize(("name", "rank"), [("lcm-lora", 4), ("dmd2", 4), ("scm", 4), ("lcm", 0)])
def test_it_trains_validates_exports_and_loads(quick, teacher, tmp_path, name, rank):
    settings = quick(tmp_path / "run", teacher=teacher, lora_rank=rank, learning_rate=1e-2)
    settings |= {"validate_every": 2, "lora_alpha": 6 if rank else None}
    run, (method, encoder) = train(name, **settings), build(name, **settings)
    student, condition = method.networks.student, encoder.condition(UNEVEN)
    grid = student.schedule.grid(4)
    untrained = student.sample(noises_of(2), condition, grid)
    for key, weight in last_checkpoint(run).items():
        method.networks.trainable[key].data.copy_(weight)
    trained = student.sample(noises_of(2), condition, grid)
    assert (trained - untrained).abs().max() > 0.01

    for model in (run, export(run, tmp_path / "whole", "diffusers")):
        found = load(model)(UNEVEN, generator=seeded(), output_type="latent").images
        torch.testing.assert_close(found, trained, atol=1e-4, rtol=1e-4)
    card = {}
    code = (run / "README.md").read_text().split("```python")[1].split("```")[0]
    exec(
        code.replace("path/to/teacher", str(teacher)).replace("path/to/this/model", str(run)), card
    )
    torch.manual_seed(0)
    stock = card["pipe"](UNEVEN, num_inference_steps=4, guidance_scale=1.0, output_type="pt").images
    torch.testing.assert_close(stock, generated(load(run), UNEVEN))
    scores = [
        row["scores"]["patch_distance"] for row in read_json(run / "metrics.json")["rows"][1:]
    ]
    assert len(set(scores)) == 6


@pytest.mark.slow
def test_it_is_evaluated_and_continued(quick, teacher, tmp_path):
    first = train("lcm-lora", **quick(tmp_path / "first", teacher=teacher, learning_rate=1e-2))
    scored = evaluate(first, output=tmp_path / "report", samples=8, metrics=[], teacher_steps=2)
    assert {row.name for row in scored.rows} == {"Teacher", "Undistilled", "Euler", "Student"}
    method = build("dmd2", **quick(tmp_path / "second", teacher=teacher, init=first))[0]
    torch.testing.assert_close(dict(method.networks.trainable), last_checkpoint(first))


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [("lcm", {"guidance": [2, 4]}, "no guidance input"), ("meanflow", {}, "no input for a jump")],
)
def test_what_it_cannot_do_is_refused(quick, teacher, tmp_path, name, changes, message):
    with pytest.raises(ToolkitError, match=message):
        train(name, **quick(tmp_path, teacher=teacher, **changes))


class Int8Linear(nn.Linear):
    def forward(self, rows):
        return nn.functional.linear(rows, self.weight / 256, self.bias)


def test_rewrites_leave_a_quantised_network_alone():
    unet = random_pipeline("tiny-sd").unet.requires_grad_(False)
    for name, layer in unet.named_modules():
        if name.endswith(("to_q", "to_k")):
            layer.__class__ = Int8Linear
            layer.weight = nn.Parameter((layer.weight * 256).to(torch.int8), False)
    inputs = (torch.randn(1, 4, 8, 8), 500, torch.randn(1, 7, 16))
    expected, weights = unet(*inputs).sample, {x.data_ptr() for x in unet.parameters()}
    ready = Fuser(torch.bfloat16).for_training(
        frozen_copy(Fuser.place(unet, torch.device("cpu"), True))
    )
    assert {x.data_ptr() for x in ready.parameters()} == weights
    assert torch.equal(ready(*inputs).sample, expected)
