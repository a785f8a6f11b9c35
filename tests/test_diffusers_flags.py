"""Commands written for diffusers' consistency-distillation scripts."""

import pytest
import yaml
from support import ROOT, assert_same_weights

from lcm_toolkit import ToolkitError, train
from lcm_toolkit.cli import run
from lcm_toolkit.diffusers_flags import SWITCHES, VALUES, translate


def test_every_flag_lands_on_its_setting(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "8")
    words = (
        "--pretrained_teacher_model=a/b --pretrained_vae_model_name_or_path c/d "
        "--output_dir=runs/x "
        "--dataset_name=e/f --train_batch_size=12 --gradient_accumulation_steps=2 --use_8bit_adam "
        "--lr_scheduler=constant --lr_warmup_steps=0 --use_fix_crop_and_size --push_to_hub "
        "--report_to=wandb --report_to=wandb --checkpoints_total_limit=10 --validation_steps=50 "
        "--enable_xformers_memory_efficient_attention"
    )
    assert translate(words.split()) == {
        **{"teacher": "a/b", "vae": "c/d", "data": "e/f", "output": "runs/x", "push_to_hub": "x"},
        **{"batch_size": 192, "device_batch_size": 12, "optimizer": "adamw-8bit"},
        **{"learning_rate_decay": "constant", "warmup_steps": "0", "aspect_buckets": False},
        **{"report_to": "wandb", "keep_checkpoints": "10", "validate_every": "50"},
        "attention": "xformers",
    }


def test_such_a_command_trains_what_our_flags_train(teachers, images, tmp_path):
    theirs = (
        f"--pretrained_teacher_model={teachers['sd']} --output_dir={tmp_path / 'theirs'} "
        f"--train_shards_path_or_url={images} --mixed_precision=fp16 --resolution=16 "
        "--learning_rate=1e-6 --loss_type=huber --ema_decay=0.95 --adam_weight_decay=0.0 "
        "--max_train_steps=2 --max_train_samples=4000000 --dataloader_num_workers=8 "
        "--validation_steps=200 --checkpointing_steps=200 --train_batch_size=2 --seed=453645634 "
        "--gradient_checkpointing "
        "--gradient_accumulation_steps=1 --resume_from_checkpoint=latest"
    )
    run(["train", "lcm", *theirs.split()])
    ours = {"mixed_precision": "fp16", "learning_rate": 1e-6, "ema_decay": 0.95, "seed": 453645634}
    ours |= {"teacher": teachers["sd"], "data": images, "max_steps": 2, "batch_size": 2}
    assert_same_weights(
        tmp_path / "theirs", train("lcm", output=tmp_path / "ours", validate_every=0, **ours)
    )
    assert yaml.safe_load((tmp_path / "theirs" / "config.yaml").read_text())[
        "gradient_checkpointing"
    ]


@pytest.mark.parametrize(
    "word", ["--w_min=5", "--scale_lr", "--hub_token=hf_secret", "--resume_from_checkpoint=x"]
)
def test_their_other_flags_point_to_the_table(word):
    with pytest.raises(ToolkitError, match=r"docs/migrating\.md") as refusal:
        run(["train", "lcm", "--pretrained_teacher_model=bundled", word])
    assert "secret" not in str(refusal.value)


def test_the_table_lists_every_accepted_flag():
    guide = (ROOT / "docs" / "migrating.md").read_text()
    assert [name for name in (*VALUES, *SWITCHES) if f"`--{name}" not in guide] == []
