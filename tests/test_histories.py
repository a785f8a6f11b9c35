"""Random histories of a run never lose its student, and never go on with changed inputs."""

import os
import random
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load, load_file
from support import PROMPTS, export, generated, last_checkpoint, nudge

import lcm_toolkit
from lcm_toolkit import ToolkitError, train
from lcm_toolkit.loaders.source import LORA_FILE

FOREIGN = {LORA_FILE: b"someone else's"}


class Killed(BaseException):
    pass


class History:
    """Does what a user might, and knows what must follow. Each action checks its own outcome."""

    def __init__(self, chance, quick, teacher, root, hub, monkeypatch):
        self.chance, self.quick, self.hub, self.monkeypatch = chance, quick, hub, monkeypatch
        self.root, self.steps, self.count = root / "0", 1, 0
        shutil.copytree(teacher, self.root / "teacher")
        (self.root / "prompts.txt").write_text("\n".join(PROMPTS))
        self.originals, self.notes, self.exports = {}, [], {}
        hub.files["me/taken"], hub.private["me/taken"] = dict(FOREIGN), True
        self.repeat()

    @property
    def run(self):
        return self.root / "run"

    def command(self, **changes):
        inputs = {"teacher": self.root / "teacher", "data": self.root / "prompts.txt"}
        fixed = {"max_samples": 2, "batch_size": 2, "learning_rate_decay": "constant"}
        often = {"checkpoint_every": 1, "keep_checkpoints": 1, "max_steps": self.steps}
        return self.quick(self.run, **inputs | fixed | often) | changes

    def repeat(self, **changes):
        if self.originals:
            with pytest.raises(ToolkitError, match="has changed"):
                train("lcm-lora", **self.command(**changes))
            return False
        train("lcm-lora", **self.command(**changes))
        assert f"| steps | {self.steps} |" in (self.run / "README.md").read_text()
        return True

    def extend(self):
        self.steps += 1
        self.repeat()

    def kill(self):
        """Every file takes its place by a rename, so dying at each of those covers all states."""
        self.steps += 1
        left, replace = [self.chance.randrange(36)], Path.replace

        def dying(path, target):
            left[0] -= 1
            if left[0] < 0:
                raise Killed
            return replace(path, target)

        with self.monkeypatch.context() as patch:
            patch.setattr(Path, "replace", dying)
            patch.setattr("lcm_toolkit.files.remove", lambda path: None)  # nobody tidies up
            try:
                self.repeat()
            except Killed:
                assert not self.originals

    def edit(self):
        name = self.chance.choice(["prompts.txt", "teacher/text_encoder/model.safetensors"])
        file = self.root / name
        self.originals.setdefault(name, file.read_bytes())
        nudge(file) if "teacher" in name else file.write_text("a different prompt")
        self.repeat()

    def undo(self):
        while self.originals:
            name, content = self.originals.popitem()
            (self.root / name).write_bytes(content)

    def move(self):
        self.count += 1
        self.root = self.root.move(self.root.with_name(str(self.count)))

    def note(self):
        self.notes.append(f"Note {len(self.notes)}.")
        with (self.run / "README.md").open("a") as card:
            print(self.notes[-1], file=card)

    def other_settings(self):
        with pytest.raises(ToolkitError, match="--seed was 0"):
            train("lcm-lora", **self.command(seed=1))

    def export(self):
        name = f"{self.chance.randrange(2)}.safetensors"
        if name in self.exports or any("teacher" in edited for edited in self.originals):
            with pytest.raises(ToolkitError, match=r"already holds|has changed"):
                export(self.run, self.root / name)
        else:
            self.exports[name] = export(self.run, self.root / name).read_bytes()

    def push(self):
        repo = self.chance.choice(["me/a", "me/b", "me/taken"])
        if repo == "me/taken":
            with pytest.raises(ToolkitError, match=r"did not upload|has changed"):
                train("lcm-lora", **self.command(push_to_hub=repo))
        elif self.repeat(push_to_hub=repo):
            files = self.hub.files[repo]
            torch.testing.assert_close(load(files[LORA_FILE]), load_file(self.run / LORA_FILE))
            assert f"load('{repo}')" in files["README.md"].decode()

    def check(self):
        assert all(x.isfinite().all() for x in load_file(self.run / LORA_FILE).values())
        card = (self.run / "README.md").read_text()
        assert all(card.count(note) == 1 for note in self.notes)
        assert all((self.root / name).read_bytes() == x for name, x in self.exports.items())
        assert self.hub.files["me/taken"] == FOREIGN
        assert not (self.run / "kept").exists()


ACTIONS = "repeat extend kill kill kill edit undo undo move note other_settings export push push"


@pytest.mark.parametrize("seed", range(int(os.environ.get("HISTORIES", 2))))
def test_any_history_ends_in_the_unbroken_runs_student(
    quick, teachers, own_hub, tmp_path, monkeypatch, seed
):
    chance = random.Random(seed)
    history = History(chance, quick, teachers["sd"], tmp_path / "work", own_hub, monkeypatch)
    for action in chance.choices(ACTIONS.split(), k=14):
        getattr(history, action)()
        history.check()
    history.undo()
    history.repeat()
    history.check()
    unbroken = train("lcm-lora", **history.command(output=tmp_path / "unbroken"))
    torch.testing.assert_close(*map(last_checkpoint, (history.run, unbroken)), rtol=0, atol=0)
    assert torch.equal(*(generated(lcm_toolkit.load(x), "a") for x in (history.run, unbroken)))
    assert (history.run / "README.md").read_text().count("| steps |") == 1
