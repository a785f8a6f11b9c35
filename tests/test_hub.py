"""Uploading and loading by repository id, against a mock Hub on loopback."""

import pytest
import torch
from huggingface_hub import ModelCard
from mock_hub import TOKEN
from safetensors.torch import load, load_file
from support import (
    assert_same_image,
    flags,
    generate_with_stock_diffusers,
    generated,
    python,
    refusal,
    snapshot,
)

import lcm_toolkit
from lcm_toolkit.loaders.source import LORA_FILE

PROMPT = "a red fox"
TRAIN_AND_LOAD = """
import sys, torch, lcm_toolkit
from lcm_toolkit.cli import run
from safetensors.torch import save_file

run(["train", "lcm-lora", *sys.argv[1].split("|")])
run(["train", "lcm", *sys.argv[2].split("|")])
drawn = {
    name: lcm_toolkit.load(name, device="cpu")(
        "a red fox", generator=torch.manual_seed(0), output_type="pt"
    )
    for name in ("me/lora", "me/full")
}
save_file({name: x.images.contiguous() for name, x in drawn.items()}, sys.argv[3])
"""


def test_push_then_load_by_id(hub, quick, teachers, tmp_path):
    hub.publish("someone/base", teachers["sd"])
    lora = flags(
        quick(tmp_path / "lora", teacher="someone/base", push_to_hub="lora", validate_every=3)
    )
    full = [*flags(quick(tmp_path / "full", "sdxl", push_to_hub="me/full")), "--hub-public"]
    python("-c", TRAIN_AND_LOAD, "|".join(lora), "|".join(full), tmp_path / "ours", **hub.client)

    assert (hub.private["me/lora"], hub.private["me/full"]) == (True, False)
    assert set(hub.files["me/lora"]) == {
        *("README.md", "student.json", "samples.png", "pytorch_lora_weights.safetensors"),
        *("pipeline.py", "few_step.py", "scheduling_few_step.py", "comfyui_workflow.json"),
    }
    assert b"base_model: someone/base" in hub.files["me/lora"]["README.md"]
    assert b"load_lora_weights('me/lora')" in hub.files["me/lora"]["README.md"]
    uploaded = b"".join([*hub.files["me/lora"].values(), *hub.files["me/full"].values()])
    assert str(tmp_path.parent).encode() not in uploaded
    kept = b"".join(content for content, _ in snapshot(tmp_path / "lora").values())
    assert TOKEN.encode() not in uploaded + kept

    def custom(repo):
        return {
            "loading": {"custom_pipeline": repo, "trust_remote_code": True},
            "call": {"prompt": PROMPT},
        }

    jobs = {
        "me/lora": {"model": "someone/base", "lora": "me/lora", **custom("me/lora")},
        "me/full": {"model": "me/full", **custom("me/full")},
    }
    stock = generate_with_stock_diffusers(jobs, tmp_path, **hub.client)
    local = {
        "me/lora": generated(
            lcm_toolkit.load(tmp_path / "lora", base=teachers["sd"], device="cpu"), PROMPT
        ),
        "me/full": generated(lcm_toolkit.load(tmp_path / "full", device="cpu"), PROMPT),
    }
    assert_same_image(load_file(tmp_path / "ours"), local)
    assert_same_image({name: stock[name] for name in local}, local)


@pytest.mark.parametrize(
    ("changes", "token", "message"),
    [
        ({"teacher": "nobody/nothing"}, TOKEN, "neither a folder nor a Hub model"),
        ({"push_to_hub": "someone/base"}, TOKEN, "is public; add --hub-public"),
        ({"push_to_hub": "me/new"}, "hf_expired", "Cannot write to me/new"),
    ],
)
def test_hub_trouble_is_one_sentence_before_training(
    own_hub, quick, teachers, tmp_path, monkeypatch, changes, token, message
):
    own_hub.publish("someone/base", teachers["sd"])
    monkeypatch.setenv("HF_TOKEN", token)
    assert message in refusal("train", "lcm-lora", *flags(quick(tmp_path / "run", **changes)))
    assert not (tmp_path / "run").exists()


def push(quick, folder, repo, method="lcm-lora", **changes):
    return lcm_toolkit.train(
        method, **quick(folder, push_to_hub=repo, **{"max_steps": 1} | changes)
    )


@pytest.mark.parametrize("other", ["sibling run", "pipeline", "checkpoint"])
def test_another_models_repository_is_refused_before_training(
    own_hub, quick, teachers, tmp_path, other
):
    if other == "sibling run":
        push(quick, tmp_path / "other", "me/a", seed=1)
    else:
        own_hub.publish("me/a", teachers["sd"])
    if other == "checkpoint":
        own_hub.files["me/a"] = {"model.ckpt": b"weights"}
    before, own_hub.private["me/a"] = dict(own_hub.files["me/a"]), True
    with pytest.raises(lcm_toolkit.ToolkitError, match="which this run did not upload"):
        push(quick, tmp_path / "run", "me/a")
    assert not (tmp_path / "run").exists()
    lcm_toolkit.train("lcm-lora", **quick(tmp_path / "run", max_steps=1))
    with pytest.raises(lcm_toolkit.ToolkitError, match="which this run did not upload"):
        push(quick, tmp_path / "run", "me/a")
    assert own_hub.files["me/a"] == before


def test_a_run_replaces_its_own_upload_and_nothing_that_was_added(own_hub, quick, tmp_path):
    push(quick, tmp_path / "run", "me/a", validate_every=1)
    files = own_hub.files["me/a"]
    mine = {"LICENSE": b"mine", "whole.safetensors": b"mine", "README.md": b"# Mine"}
    files |= mine
    run = push(quick, tmp_path / "run", "me/a", max_steps=2)
    assert files[LORA_FILE] == (run / LORA_FILE).read_bytes()
    assert "samples.png" not in files and files.items() >= mine.items()
    files[LORA_FILE] = b"replaced by hand"
    with pytest.raises(lcm_toolkit.ToolkitError, match=f"holds {LORA_FILE}"):
        push(quick, run, "me/a", max_steps=3)


def test_a_new_repositorys_licence_joins_the_card(own_hub, quick, tmp_path):
    own_hub.files["me/a"], own_hub.private["me/a"] = (
        {"README.md": b"---\nlicense: mit\n---\n"},
        True,
    )
    push(quick, tmp_path / "run", "me/a")
    card = ModelCard(own_hub.files["me/a"]["README.md"].decode())
    assert (card.data.license, card.data.library_name) == ("mit", "diffusers")
    assert "load('me/a')" in card.text


def test_each_upload_is_whole_and_names_its_own_repository(own_hub, quick, tmp_path):
    run = push(quick, tmp_path / "run", "me/a")
    (run / LORA_FILE).unlink()
    push(quick, run, "me/c")
    first, second = own_hub.files["me/a"], own_hub.files["me/c"]
    assert second["README.md"] == first["README.md"].replace(b"me/a", b"me/c") != first["README.md"]
    torch.testing.assert_close(load(second[LORA_FILE]), load(first[LORA_FILE]), rtol=0, atol=0)
