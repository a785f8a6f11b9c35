"""Uploading and loading by repository id, against a mock Hub on loopback."""

import subprocess
import sys

import pytest
from mock_hub import TOKEN
from safetensors.torch import load_file
from support import (
    assert_same_picture,
    draw_with_stock_diffusers,
    environment,
    flags,
    picture,
    python,
    snapshot,
)

import lcm_toolkit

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
        *("pipeline.py", "few_step.py", "scheduling_few_step.py"),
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
    stock = draw_with_stock_diffusers(jobs, tmp_path, **hub.client)
    local = {
        "me/lora": picture(
            lcm_toolkit.load(tmp_path / "lora", base=teachers["sd"], device="cpu"), PROMPT
        ),
        "me/full": picture(lcm_toolkit.load(tmp_path / "full", device="cpu"), PROMPT),
    }
    assert_same_picture(load_file(tmp_path / "ours"), local)
    assert_same_picture({name: stock[name] for name in local}, local)


@pytest.mark.parametrize(
    ("changes", "token", "message"),
    [
        ({"teacher": "nobody/nothing"}, TOKEN, "neither a folder nor a Hub model"),
        ({"push_to_hub": "someone/base"}, TOKEN, "is public; add --hub-public"),
        ({"push_to_hub": "me/new"}, "hf_expired", "Cannot write to me/new"),
    ],
)
def test_hub_trouble_is_one_sentence_before_training(
    hub, quick, teachers, tmp_path, changes, token, message
):
    hub.publish("someone/base", teachers["sd"])
    arguments = flags(quick(tmp_path / "run", **changes))
    result = subprocess.run(
        [sys.executable, "-m", "lcm_toolkit", "train", "lcm-lora", *arguments],
        env=environment(**hub.client | {"HF_TOKEN": token}),
        capture_output=True,
        text=True,
    )
    assert result.returncode == 1
    assert message in result.stderr.splitlines()[-1]
    assert "Traceback" not in result.stderr
    assert not (tmp_path / "run").exists()
