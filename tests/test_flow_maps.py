"""Flow-map runs from end to end: networks, data, exports and refusals."""

import json
import runpy
import shutil
import sys
from unittest.mock import Mock

import pytest
import torch
import torchvision
from diffusers import AutoencoderKL, DiffusionPipeline, StableDiffusionPipeline
from PIL import Image
from support import (
    PROMPTS,
    ROOT,
    assert_same_image,
    assert_same_to_rounding,
    assert_same_weights,
    at_step,
    build,
    flags,
    generate_with_stock_diffusers,
    generated,
    in_two_processes,
    last_checkpoint,
    seeded,
)
from torch.nn.attention import SDPBackend, sdpa_kernel

from lcm_toolkit import ToolkitError, evaluate, load, optimize, train
from lcm_toolkit.cli import run
from lcm_toolkit.data.batches import Batches
from lcm_toolkit.data.encoding import Sample
from lcm_toolkit.methods import METHODS, training_settings
from lcm_toolkit.methods.micro_batch import Inputs
from lcm_toolkit.models.dropout import Dropout
from lcm_toolkit.models.loss_networks import Lpips
from lcm_toolkit.runtime import tangents
from lcm_toolkit.training.checkpoints import Checkpoints
from lcm_toolkit.training.plan import Plan
from lcm_toolkit.training.run_folder import RunFolder

# A method, what it starts from, and its other settings.
RUNS = {
    "sit": ("meanflow", "classes", {"model": "sit-t/2", "export_decay": 0.9}),
    "unet": ("ict", "scratch", {"dropout": 0.2}),
    "flow": ("flow", "classes", {"guidance": 2.0}),
    "sd": ("meanflow", "sd", {"lora_rank": 4}),
    "sdxl": ("meanflow", "sdxl", {"lora_rank": 0}),
    "sd-scm": ("scm", "sd-v", {}),
}


@pytest.fixture(scope="module")
def runs(quick_for, tmp_path_factory):
    root = tmp_path_factory.mktemp("flow-maps")

    def finished(name):
        method, family, changes = RUNS[name]
        settings = quick_for(method, root / name, family, learning_rate=3e-3, **changes)
        return train(method, **settings), settings

    return finished


def prompt_for(name):
    return {"sit": ["dog"], "flow": ["dog"], "unet": []}.get(name, ["a cake"])


def shaken(method):
    with torch.no_grad():
        for weight in method.networks.trainable.values():
            weight += 0.05 * torch.randn(weight.shape, generator=seeded())


@pytest.mark.parametrize("name", RUNS)
def test_tangents_match_torchs_plain_ones_and_finite_differences(
    quick_for, tmp_path, monkeypatch, name
):
    monkeypatch.setattr(tangents, "SCORES_AT_ONCE", 1000)
    monkeypatch.setattr("lcm_toolkit.runtime.cpu.kernels.MIN_WORK", 0)
    _, family, changes = RUNS[name]
    changes = {key: value for key, value in changes.items() if key != "guidance"}
    method, encoder = build("meanflow", **quick_for("meanflow", tmp_path, family, **changes))
    shaken(method)
    condition = encoder.condition((prompt_for(name) or [""]) * 2)
    inputs = Inputs(condition, torch.tensor([5, 77]))
    x, v = torch.randn(
        2, 2, *method.family.latent_shape(method.settings.resolution), generator=seeded()
    )
    t, r = torch.tensor([[0.5, 0.7], [0.1, 0.7]], dtype=torch.float64)

    def velocity(x, t):
        return method.path.velocity(*method.unfused(x, t, *inputs, end=r), t)

    value, change = tangents.with_tangent(velocity, (x, t), (v, torch.ones_like(t)))
    with torch.no_grad():
        torch.testing.assert_close(value, method.velocity(x, t, inputs, r), atol=1e-4, rtol=1e-4)
        step = 1e-4
        secant = (velocity(x + step * v, t + step) - velocity(x - step * v, t - step)) / (2 * step)
    assert (change - secant).norm() < 0.03 * secant.norm()
    monkeypatch.delitem(tangents.RULES, torch.nn.functional.scaled_dot_product_attention)
    with sdpa_kernel(SDPBackend.MATH):
        plain = tangents.with_tangent(velocity, (x, t), (v, torch.ones_like(t)))[1]
    assert (change - plain).norm() < 1e-4 * plain.norm()


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@pytest.mark.parametrize(("family", "changes"), [("sdxl", {}), ("scratch", {"model": "sit-t/2"})])
def test_half_precision_tangents_point_the_same_way(quick, tmp_path, family, changes, precision):
    def drift(mixed_precision):
        settings = quick(tmp_path, family, mixed_precision=mixed_precision, **changes)
        method, encoder = build("meanflow", **settings)
        shaken(method)
        shape = method.family.latent_shape(method.settings.resolution)
        x, v = torch.randn(2, 2, *shape, generator=seeded())
        t, condition = torch.tensor([0.5, 0.9], dtype=torch.float64), encoder.condition(PROMPTS[:2])
        return method.drift(None, (v, x), x, t, t / 4, Inputs(condition), torch.ones_like(t))[1]

    assert torch.cosine_similarity(drift(precision).flatten(1), drift("no").flatten(1)).min() > 0.99


@pytest.mark.parametrize("rank", [0, 4])
@pytest.mark.parametrize("family", ["sd", "sdxl"])
def test_a_student_starts_as_its_teacher_whatever_the_jump(quick, tmp_path, family, rank):
    method, encoder = build("meanflow", **quick(tmp_path, family, lora_rank=rank))
    x, condition = torch.randn(2, 4, 8, 8, generator=seeded()), encoder.condition(PROMPTS[:2])
    teacher = method.networks.teacher
    angles = teacher.schedule.levels[[999, 400]]
    t, size = method.path.time_of(angles.cos(), angles.sin()), angles.cos() + angles.sin()
    found = method.student(x / size.float().view(-1, 1, 1, 1), t, condition, end=0 * t)
    torch.testing.assert_close(found, teacher(x, angles, condition), atol=2e-3, rtol=1e-3)
    found.clean.sum().backward()
    assert method.networks.trainable["time_embedding.cond_proj.weight"].grad.any()


@pytest.mark.parametrize("name", RUNS)
def test_the_export_draws_what_the_trained_network_does(runs, name):
    folder, settings = runs(name)
    method, encoder = build(RUNS[name][0], **settings)
    for part, weights in method.stored().items():
        for key, stored in last_checkpoint(folder, part).items():
            weights[key].data.copy_(stored)
    shape, generator = (1, *method.family.latent_shape(method.settings.resolution)), seeded()
    noises = torch.stack([torch.randn(shape, generator=generator) for _ in range(4)])
    condition, pipeline = encoder.condition(prompt_for(name) or [""]), load(folder)
    for steps in (1, 2, 4):
        call = {"num_inference_steps": steps, "generator": seeded(), "output_type": "latent"}
        expected = method.networks.exported.sample(
            noises, condition, method.spec.schedule.grid(steps)
        )
        found = pipeline(*prompt_for(name), **call).images
        assert (found - expected).norm() < 1e-3 * expected.norm()


def test_stock_diffusers_loads_exports_with_any_code_of_their_own(runs, teachers, hub, tmp_path):
    # A student that jumps to data is an ordinary LoRA.
    lora, call = (
        runs("sd-scm")[0],
        {"prompt": "a cake", "num_inference_steps": 4, "guidance_scale": 1},
    )
    jobs = {"lora": {"model": teachers["sd-v"], "lora": lora, "call": call}}
    expected = {"lora": generated(load(lora), "a cake")}
    for name in ("sit", "unet", "sd", "sdxl"):
        folder = runs(name)[0]
        hub.publish(f"me/{name}", folder)
        call = {"prompt": prompt_for(name)} if prompt_for(name) else {}
        expected[name] = generated(load(folder), **call)
        load(folder).save_pretrained(tmp_path / name)
        for place in (f"me/{name}", tmp_path / name):
            loading = {"custom_pipeline": place, "trust_remote_code": True}
            jobs[f"{name} {place}"] = {"model": place, "loading": loading, "call": call}
    jobs["sit by its index"] = jobs["sit me/sit"] | {"loading": {"trust_remote_code": True}}
    found = generate_with_stock_diffusers(jobs, tmp_path, **hub.client)
    for job in jobs:
        assert_same_image(found[job], expected[job.split()[0]])


@pytest.mark.parametrize("loader", [DiffusionPipeline, StableDiffusionPipeline])
def test_stock_pipelines_refuse_a_student_that_they_would_sample_wrongly(runs, loader):
    with pytest.raises(ValueError, match="trust_remote_code"):
        loader.from_pretrained(runs("sd")[0])


def test_load_never_runs_an_exports_code(runs, tmp_path):
    folder = shutil.copytree(runs("sit")[0], tmp_path / "copy")
    for code in folder.rglob("*.py"):
        code.write_text("raise SystemExit")
    assert_same_image(generated(load(folder), "cat"), generated(load(runs("sit")[0]), "cat"))


def test_optimize_and_image_to_image_tell_the_student_its_jumps(runs):
    pipeline = load(runs("sd")[0])
    expected = generated(pipeline, "a cake")
    assert_same_image(generated(optimize(pipeline, compile=False), "a cake"), expected)
    editor = load(runs("sd")[0], task="image-to-image")
    weak, strong = (generated(editor, "a cake", image=expected, strength=x) for x in (0.3, 1.0))
    editor.unet.time_embedding.cond_proj.weight.zero_()
    assert not torch.allclose(strong, generated(editor, "a cake", image=expected, strength=1.0))
    assert not torch.allclose(weak, strong)


def test_generate_evaluate_and_export(runs, tmp_path):
    folder = runs("sit")[0]
    run(["generate", str(folder), "--prompt", "dog", "--output", str(tmp_path / "drawn")])
    drawn = Image.open(tmp_path / "drawn" / "dog-seed0.png")
    assert drawn.tobytes() == load(folder)("dog", generator=seeded()).images[0].tobytes()
    with pytest.raises(ToolkitError, match="no class 'dgo'; the closest are dog"):
        run(["generate", str(folder), "--prompt", "dgo", "--output", str(tmp_path / "drawn")])

    run(["export", str(folder), "--format", "diffusers", "--output", str(tmp_path / "export")])
    assert_same_image(generated(load(tmp_path / "export"), "cat"), generated(load(folder), "cat"))
    for unfit in ("lora", "single-file"):
        with pytest.raises(ToolkitError, match="only format is diffusers"):
            run(["export", str(runs("sd")[0]), "--format", unfit, "--output", str(tmp_path / "x")])

    quickly = {"samples": 8, "metrics": []}
    scored = evaluate(runs("flow")[0], output=tmp_path / "report", **quickly)
    assert ([row.steps for row in scored.rows], scored.reference) == ([1, 2, 4, 50], "real images")
    with pytest.raises(ToolkitError, match="give --real"):
        evaluate(tmp_path / "export", output=tmp_path / "other", **quickly)


@pytest.mark.parametrize("teacher", ["flow", "sd"])
def test_distilled_students_are_validated_and_evaluated(runs, quick, tmp_path, teacher):
    changes = {"teacher": runs("flow")[0], "data": None} if teacher == "flow" else {}
    folder = train("meanflow", **quick(tmp_path / "run", validate_every=2, **changes))
    scored = evaluate(folder, output=tmp_path / "report", samples=8, metrics=[], teacher_steps=2)
    for rows in (
        json.loads((folder / "metrics.json").read_text())["rows"],
        scored.as_json()["rows"],
    ):
        distances = [row["scores"]["patch_distance"] for row in rows if row["role"] != "teacher"]
        assert {row["role"] for row in rows} >= {"teacher", "undistilled", "student"}
        assert len(set(distances)) == len(distances)


def test_a_pixel_teacher_and_a_flows_lora_are_exported_whole(runs, quick, tmp_path):
    starts = {"pixel": {}, "classes": {"model": None, "teacher": runs("flow")[0], "lora_rank": 2}}
    for family, changes in starts.items():
        settings = quick(tmp_path / family, family, learning_rate=3e-3, **changes)
        student, teacher = (load(x).unet for x in (train("cd", **settings), settings["teacher"]))
        assert torch.equal(student.conv_in.weight, teacher.conv_in.weight)
        assert not torch.equal(*(x.mid_block.resnets[0].conv1.weight for x in (student, teacher)))


def test_latents_from_scratch(quick_for, teachers, tmp_path):
    changes = {"vae": teachers["sd"], "resolution": 16, "validate_every": 2}
    pipeline = load(train("imm", **quick_for("imm", tmp_path / "run", "classes", **changes)))
    latents = pipeline("cat", generator=seeded(), output_type="latent").images
    decoded = load(teachers["sd"]).vae.decode(latents / pipeline.vae.config.scaling_factor).sample
    assert_same_image(generated(pipeline, "cat"), (decoded / 2 + 0.5).clamp(0, 1))


@pytest.mark.parametrize("method", ["ct", "esc"])
def test_a_resumed_run_is_bit_identical(quick_for, tmp_path, monkeypatch, method):
    changes = {"max_steps": 5, "checkpoint_every": 2, "dropout": 0.2, "export_decay": 0.9}
    settings = quick_for(method, tmp_path / "broken", "classes", **changes)
    whole = train(method, **settings | {"output": tmp_path / "whole"})
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        at_step(patch, 3, lambda: 1 / 0)
        train(method, **settings)
    assert Checkpoints(RunFolder(tmp_path / "broken")).steps() == [2]
    assert_same_weights(whole, train(method, **settings))
    assert_same_image(generated(load(whole), "cat"), generated(load(tmp_path / "broken"), "cat"))


@pytest.mark.parametrize(
    "method", ["meanflow", "shortcut", pytest.param("imm", marks=pytest.mark.slow)]
)
def test_the_batch_layout_changes_only_rounding(quick_for, tmp_path, method):
    settings = quick_for(method, tmp_path / "whole", "classes", batch_size=12, dropout=0.2)
    whole = train(method, **settings)
    split = {"output": tmp_path / "split", "device_batch_size": 5, "gradient_checkpointing": True}
    assert_same_to_rounding(whole, train(method, **settings | split))
    if method == "imm":
        shared = flags(settings | {"output": tmp_path / "two"})
        in_two_processes("-m", "lcm_toolkit", "train", method, *shared)
        assert_same_to_rounding(whole, tmp_path / "two")


def test_an_mmds_groups_are_never_split(quick_for, tmp_path):
    settings = quick_for("imm", tmp_path / "whole", "scratch", batch_size=8)
    split = {"output": tmp_path / "split", "device_batch_size": 2}
    with pytest.raises(ToolkitError, match="--device-batch-size must be at least"):
        train("imm", **settings | split)


def test_class_groups_hold_one_class_and_every_sample():
    samples = [Sample(str(n), "abc"[n % 7 % 3], (1, 1)) for n in range(23)]
    batches = Batches(samples, Mock(), 0, 8, class_run=4)
    drawn = [batches._sample(number) for number in range(120)]
    assert all(len({x.text for x in drawn[i : i + 4]}) == 1 for i in range(0, 120, 4))
    assert set(drawn[:28]) == set(samples)


def test_dropout_follows_each_samples_key():
    dropout, ones = Dropout(0.3), torch.ones(3, 5000)
    dropout.keys = torch.tensor([7, 123_456, 7])
    masks = dropout.applied(ones, 0)
    dropout.applied(torch.ones(3, 9000), 0)  # a larger layer must not change the others' masks
    assert torch.equal(masks, dropout.applied(ones, 0)) and torch.equal(masks[0], masks[2])
    assert (masks == 0).float().mean() == pytest.approx(0.3, abs=0.02)
    assert masks.mean() == pytest.approx(1, abs=0.03)
    assert (
        torch.stack([*masks[:2], dropout.applied(ones, 9)[0]]).corrcoef().triu(1).abs().max() < 0.05
    )


@pytest.mark.parametrize(
    ("method", "line"),
    [
        ("meanflow", "path: cosine"),
        ("meanflow", "grid_size: 20"),
        ("meanflow", "end_time: fixed"),
        ("meanflow", "distance: l1"),
        ("scm", "path: linear"),
        ("scm", "end_time: random"),
        ("ict", "path: cosine"),
        ("ict", "distance: mmd"),
        ("ict", "distance: lpips"),
        ("ct", "end_time: gradual"),
        ("imm", "time_sampler: lognormal"),
        ("esc", "plug_in_share: 0"),
        ("esc", "class_group_size: 1"),
        ("esc", "end_time: random"),
        ("esc", "learned_weighting: false"),
        ("esc", "tangent_warmup: 0.9"),
        ("esc", "guidance: 2"),
        ("shortcut", "guidance: 2"),
    ],
)
def test_one_line_of_yaml_swaps_a_part(quick_for, tmp_path, monkeypatch, method, line):
    if "lpips" in line:
        untrained = torchvision.models.vgg16
        monkeypatch.setattr(torchvision.models, "vgg16", lambda weights=None: untrained())
        monkeypatch.setattr("lcm_toolkit.models.loss_networks.LPIPS_SIDE", 32)
    (tmp_path / "swap.yaml").write_text(line)
    settings = quick_for(method, None, "classes", batch_size=16, learning_rate=3e-3)
    usual = last_checkpoint(train(method, **settings | {"output": tmp_path / "usual"}))
    swapped = train(method, tmp_path / "swap.yaml", **settings | {"output": tmp_path / "swapped"})
    assert not torch.equal(last_checkpoint(swapped)["conv_out.weight"], usual["conv_out.weight"])
    assert generated(load(swapped), "cat").std() > 0


@pytest.mark.parametrize(("model", "millions"), [("sit-xl/2", 676), ("sit-b/2", 131)])
def test_sits_have_the_papers_sizes(class_folders, teachers, model, millions):
    classes = [str(number) for number in range(1000)]
    settings = {"model": model, "data": class_folders, "classes": classes, "vae": teachers["sd"]}
    family = Plan(training_settings("esc", dry_run=True, **settings)).family
    assert family.skeleton.num_parameters() / 1e6 == pytest.approx(millions, rel=0.01)


def test_class_folders_as_people_save_them(quick_for, class_folders, tmp_path):
    def plan(data, **changes):
        return Plan(
            training_settings(
                "flow", **quick_for("flow", tmp_path / "run", "classes", data=data, **changes)
            )
        )

    data = tmp_path / "data"
    for split in ("train", "val"):
        shutil.copytree(class_folders / "cat", data / split / "3_cafe\u0301")
        shutil.copytree(class_folders / "dog", data / split / "dog")
    shutil.copytree(class_folders / "dog", data / "__MACOSX" / "junk")
    assert plan(data).family.classes == ["3_café", "dog"]
    assert {example.repeats for example in plan(data).dataset().examples} == {1}
    assert (
        plan(data, labels=False).family.classes == plan(data / "val" / "dog").family.classes == []
    )
    with pytest.raises(ToolkitError, match="no class 'dog'"):
        plan(data, classes=["3_café", "bird"]).dataset()
    shutil.copy(class_folders / "cat" / "0.png", data / "loose.png")
    with pytest.raises(ToolkitError, match=r"loose\.png is outside the class folders"):
        plan(data)


@pytest.mark.parametrize(
    ("method", "family", "changes", "message"),
    [
        ("ct", "sd", {}, "ct takes --model"),
        ("cd", "scratch", {}, "cd takes --teacher"),
        ("scm", "sd", {"model": "unet-tiny"}, "not both"),
        ("flow", "scratch", {"model": "sit-m/2"}, "no --model sit-m/2"),
        ("flow", "scratch", {"model": "sit-t/3"}, "multiple of 3"),
        ("flow", "scratch", {"model": "sit-t/16"}, "multiple of 16"),
        ("flow", "scratch", {"zero_snr": True}, "no noise schedule"),
        ("flow", "scratch", {"data": None}, "give --data"),
        ("flow", "scratch", {"guidance": 2}, "unconditional"),
        ("flow", "scratch", {"lora_rank": 4}, "does not go with --model"),
        ("imm", "scratch", {"batch_size": 6}, "multiple of the group size 4"),
        ("meanflow", "scratch", {"distance": "mmd"}, "compares velocities"),
        ("meanflow", "pixel", {}, "no input for a jump's end"),
        ("cd", "sd", {"distance": "lpips"}, "cannot train on latents"),
        ("cd", "sd", {"guidance": [2, 4]}, "one --guidance"),
    ],
)
def test_refusals(quick, tmp_path, method, family, changes, message):
    with pytest.raises(ToolkitError, match=message):
        train(method, **quick(tmp_path / "run", family, **changes))
    assert not (tmp_path / "run").exists()


def test_only_a_many_step_flow_teaches_and_only_flow_maps(runs, quick, tmp_path):
    for method, name, message in [
        ("lcm", "flow", "is a flow model"),
        ("cd", "unet", "already a few-step"),
    ]:
        with pytest.raises(ToolkitError, match=message):
            train(method, **quick(tmp_path, teacher=runs(name)[0], data=None))
    with pytest.raises(ToolkitError, match="--init is for"):
        train("lcm", **quick(tmp_path, init=runs("sd")[0]))


def test_the_documented_method_trains(class_folders, tmp_path, monkeypatch):
    example = ROOT / "examples" / "own_method.py"
    assert len(example.read_text().splitlines()) < 60
    monkeypatch.setitem(METHODS, "shrinking", None)
    monkeypatch.setattr(sys, "argv", ["", str(class_folders), str(tmp_path), "3"])
    runpy.run_path(str(example), run_name="__main__")
    log = RunFolder(tmp_path).metrics()
    assert log[2]["distance"] < log[0]["distance"]  # as its step shrinks
    assert generated(load(tmp_path), "dog").std() > 0


@pytest.mark.parametrize("given", [None, 0.0])
def test_a_vaes_shift_factor_is_applied_both_ways(quick, teachers, tmp_path, given):
    vae = AutoencoderKL.from_pretrained(teachers["sd"] / "vae", shift_factor=0.3)
    vae.save_pretrained(tmp_path / "vae")
    settings = quick(
        tmp_path / "run", "classes", vae=tmp_path / "vae", resolution=16, latent_shift=given
    )
    shift, scale = 0.3 if given is None else given, vae.config.scaling_factor
    pixels = torch.rand(2, 3, 16, 16) * 2 - 1
    mean = build("flow", **settings)[1]._autoencoder.encode(pixels)[0]
    torch.testing.assert_close(mean, (vae.encode(pixels).latent_dist.mean - shift) * scale)
    train("flow", **settings | {"max_steps": 1})
    pipe = load(train("flow", **settings))
    call = {"num_inference_steps": 2, "generator": torch.manual_seed(0), "output_type": "latent"}
    expected = vae.decode(pipe("cat", **call).images / scale + shift).sample / 2 + 0.5
    assert_same_image(generated(pipe, "cat", num_inference_steps=2), expected.clamp(0, 1))


def test_lpips_has_its_published_layer_weights(monkeypatch):
    untrained = torchvision.models.vgg16
    monkeypatch.setattr(torchvision.models, "vgg16", lambda weights=None: untrained())
    weights = [layer.model[-1].weight for layer in Lpips(torch.device("cpu")).network.lins]
    assert len(weights) == 5 and all(x.min() >= 0 for x in weights)  # as no random start is
