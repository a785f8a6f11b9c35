"""Nothing that a user or another run made is overwritten, and nothing is misreported."""

import os
import shutil
import stat

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import (
    assert_same_image,
    assert_same_weights,
    export,
    generated,
    python,
    snapshot,
)

from lcm_toolkit import ToolkitError, load, train
from lcm_toolkit.export.card import with_edits
from lcm_toolkit.files import read_json_lines
from lcm_toolkit.loaders.source import LORA_FILE


def test_a_student_outlives_its_only_checkpoint(quick, tmp_path):
    run = train("lcm-lora", **quick(tmp_path / "run"))
    student, (checkpoint,) = (run / LORA_FILE).read_bytes(), run.glob("checkpoints/*")
    (checkpoint / "student.safetensors").write_bytes(b"cut")
    with pytest.raises(ToolkitError, match="move it away"):
        train("lcm-lora", **quick(run, max_steps=4))
    checkpoint.move(tmp_path / "damaged")
    for changes, message in (({"seed": 1}, "--seed was 0"), ({}, "no checkpoint to go on from")):
        with pytest.raises(ToolkitError, match=message):
            train("lcm-lora", **quick(run, max_steps=4, **changes))
    assert (run / LORA_FILE).read_bytes() == student


def test_a_student_outlives_a_return_to_an_earlier_checkpoint(quick, tmp_path):
    run = train("lcm-lora", **quick(tmp_path, max_steps=4, checkpoint_every=2))
    student = (run / LORA_FILE).read_bytes()
    shutil.rmtree(max(run.glob("checkpoints/*")))
    train("lcm-lora", **quick(run, max_steps=3))
    assert (
        (run / "kept" / "1" / LORA_FILE).read_bytes() == student != (run / LORA_FILE).read_bytes()
    )


def test_notes_on_the_card_survive_and_its_facts_are_renewed(quick, tmp_path):
    settings = quick(tmp_path / "run", max_steps=1, validate_every=9)

    def with_notes(text):
        text = text.replace("## diffusers\n", "Best on foxes.\n\n## diffusers\n")
        return text.replace("# sd in 1-4 steps", "# Foxy") + "\n## Notes\n\nMine.\n"

    card = train("lcm-lora", **settings) / "README.md"
    card.write_bytes(with_notes(card.read_text()).replace("\n", "\r\n").encode("utf-8-sig"))
    for steps in (2, 3):
        train("lcm-lora", **settings | {"max_steps": steps})
    text = card.read_text()
    assert all(text.count(x) == 1 for x in ("# Foxy", "Best on foxes.", "Mine.", "| steps |"))
    assert "| steps | 3 |" in text and "# sd in" not in text and text.count("<!-- scores") == 1
    assert not (tmp_path / "run" / "kept").exists()


LINES = st.lists(st.sampled_from("abcdefgh"), max_size=8)


@given(LINES, LINES, st.lists(st.tuples(st.integers(0, 8), st.sampled_from("XYZ")), max_size=4))
def test_merging_keeps_every_note_and_changes_nothing_else(before, card, notes):
    def text(lines):
        return "".join(f"{line}\n" for line in lines)

    edited = list(before)
    for place, note in notes:
        edited.insert(place, note)
    merged = with_edits(text(card), [text(before)], text(edited))
    assert [x for x in merged if x.isupper()] == [x for x in edited if x.isupper()]
    assert with_edits(text(card), [text(before)], text(before)) == text(card)
    assert with_edits(text(card), [text(before)], text(card)) == text(card)
    assert with_edits(text(before), [text(before)], text(edited)) == text(edited)


def test_any_other_file_that_the_user_changed_is_kept(quick, tmp_path):
    run = train("lcm-lora", **quick(tmp_path, max_steps=1))
    names = [LORA_FILE, "pipeline.py", "config.yaml", "report.html", "samples.png", "skipped.txt"]
    for name in names:
        (run / name).write_text(f"my {name}")
    train("lcm-lora", **quick(run, max_steps=2))
    train("lcm-lora", **quick(run, max_steps=3))
    kept = {file.name: file.read_text() for file in run.glob("kept/*/*")}
    assert kept == {name: f"my {name}" for name in names}


@pytest.mark.parametrize(
    ("method", "lost"),
    [
        ("lcm-lora", LORA_FILE),
        ("lcm-lora", "student.json"),
        ("lcm", "vae/diffusion_pytorch_model.safetensors"),
    ],
)
def test_a_finished_runs_lost_file_is_exported_again(quick, tmp_path, method, lost):
    run = train(method, **quick(tmp_path, max_steps=1))
    (run / "pipeline.py").write_text("# mine")
    expected, log = generated(load(run), "a"), (run / "metrics.jsonl").read_text()
    for damage in (os.unlink, lambda file: os.truncate(file, 0)):
        damage(run / lost)
        train(method, **quick(run, max_steps=1))
        assert torch.equal(generated(load(run), "a"), expected)
    assert ((run / "pipeline.py").read_text(), (run / "metrics.jsonl").read_text()) == (
        "# mine",
        log,
    )
    (run / lost).unlink()
    shutil.rmtree(run / "checkpoints")
    with pytest.raises(ToolkitError, match=f"has lost {lost}"):
        train(method, **quick(run, max_steps=1))


def test_one_launch_mends_any_number_of_cut_cache_entries(quick, images, tmp_path):
    settings = quick(tmp_path / "first", data=images, cache_dir=tmp_path / "cache")
    first = train("lcm-lora", **settings)
    entries = sorted(tmp_path.glob("cache/*/*/*"))
    assert len(entries) == 13
    for number, entry in enumerate(entries):
        os.truncate(entry, entry.stat().st_size * number // 13)
    assert_same_weights(first, train("lcm-lora", **settings | {"output": tmp_path / "second"}))


FULL_DISK = """
import resource, signal, sys
from lcm_toolkit.cli import main

signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
for limit in (500, 20_000):
    resource.setrlimit(resource.RLIMIT_FSIZE, (limit, -1))
    for kind, name in (("diffusers", "a"), ("lora", "b"), ("lora", "c.safetensors"),
                       ("single-file", "d.safetensors")):
        try:
            main(["export", sys.argv[1], "--format", kind, "--output", f"{sys.argv[2]}/{name}"])
        except SystemExit as stop:
            print(stop.code)
"""


@pytest.mark.skipif(os.name != "posix", reason="needs a limit on the size of files")
def test_a_failed_export_is_a_sentence_and_leaves_nothing(students, tmp_path):
    student = students("lcm-lora", "sd")
    lines = python("-B", "-c", FULL_DISK, student, tmp_path).splitlines()
    assert len(lines) == 8 and all(x.startswith(f"error: Cannot write {tmp_path}") for x in lines)
    assert not snapshot(tmp_path) and ".partial" not in "".join(lines)
    again = export(student, tmp_path / "a", "diffusers")
    assert_same_image(generated(load(again), "a"), generated(load(student), "a"))


@pytest.mark.parametrize(
    "edit",
    [
        lambda text: "\n" + text.replace("\n", "\n  \n"),
        lambda text: "\ufeff" + text.replace("\n", "\r\n"),
        lambda text: text.rstrip(),
        lambda text: text + '{"step": 3, "lo',
        lambda text: text + "\0" * 99,
    ],
)
def test_a_log_as_editors_and_crashes_leave_it(quick, tmp_path, edit):
    log = train("lcm-lora", **quick(tmp_path, max_steps=2)) / "metrics.jsonl"
    rows = read_json_lines(log)
    log.write_bytes(edit(log.read_text()).encode())
    train("lcm-lora", **quick(tmp_path))
    assert [row["step"] for row in read_json_lines(log)] == [1, 2, 3]
    assert read_json_lines(log)[:2] == rows


@pytest.mark.parametrize(
    ("pattern", "text", "message"),
    [
        ("metrics.jsonl", "[1]\n{}\n", "Line 1 of"),
        ("checkpoints/*/state.json", '{"format_version": 1, "stop": 1}', "state.json is damaged"),
        ("checkpoints/*/state.json", "[" * 10**6, "state.json is nested too deeply"),
        ("run.json", '{"format_version": 2, "given": []}', "run.json is damaged"),
    ],
    ids=["log", "state", "nested", "record"],
)
def test_a_damaged_record_is_named_and_left(quick, tmp_path, pattern, text, message):
    (file,) = train("lcm-lora", **quick(tmp_path, max_steps=1)).glob(pattern)
    file.write_text(text)
    with pytest.raises(ToolkitError, match=message):
        train("lcm-lora", **quick(tmp_path))
    assert file.read_text() == text


@pytest.mark.skipif(os.name != "posix", reason="needs a umask")
@pytest.mark.parametrize("mask", [0o022, 0o007])
def test_every_file_has_the_umasks_mode(quick, tmp_path, mask):
    before = os.umask(mask)
    try:
        run = train("lcm-lora", **quick(tmp_path / "run", max_steps=1))
        export(run, tmp_path / "whole", "diffusers")
        export(run, tmp_path / "one.safetensors", "single-file")
    finally:
        os.umask(before)
    modes = {(x.is_dir(), stat.S_IMODE(x.stat().st_mode)) for x in tmp_path.rglob("[!.]*")}
    assert modes == {(False, 0o666 & ~mask), (True, 0o777 & ~mask)}


@pytest.mark.parametrize(
    ("earliest", "share", "remark"),
    [(120, 0.0, "None of the 4 steps"), (3, 0.25, "Only 1 of the 4 steps"), (0, 0.5, None)],
)
def test_auto_says_how_much_of_its_finish_it_ran(quick, tmp_path, capsys, earliest, share, remark):
    finish = {"finish_share": 0.5, "earliest_finish": earliest}
    card = (train("auto", **quick(tmp_path, max_steps=4, **finish)) / "README.md").read_text()
    assert f"| finish_share | {share} |" in card
    assert ("critic_learning_rate" in card) == bool(share)
    for text in (card, capsys.readouterr().err):
        assert remark in text if remark else "--earliest-finish" not in text
