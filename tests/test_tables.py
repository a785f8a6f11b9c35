"""Prompt files and caption tables as people save them, and the built-in prompts."""

import json

import pyarrow
import pytest
from pyarrow import parquet
from support import assert_same_weights

from lcm_toolkit import ToolkitError, train
from lcm_toolkit.data import sources
from lcm_toolkit.data.sources import GENERAL_PROMPTS, read_dataset, read_prompts
from lcm_toolkit.evaluation.evaluate import Evaluation
from lcm_toolkit.settings import EvaluateSettings
from lcm_toolkit.training.validation import Validator

PROMPTS = ["poster, text, logo", "café at night", "{red|blue} car -- parked"]
ROWS = [{"id": number, "Prompt": prompt} for number, prompt in enumerate(PROMPTS)]


def lines(form, *above, end="\n"):
    return end.join([*above, *(form.format(x, n) for n, x in enumerate(PROMPTS))]) + end


LISTS = {
    "plain": lines("{}"),
    "Windows": lines("{}", end="\r\n"),
    "old Mac": lines("{}", end="\r"),
    "blank lines": lines(" {}", end=" \n\n\t\n"),
    "comments": lines("{}\n  # note", "# prompt, text", "#"),
    "from a chat": lines("{}", "```text") + "```",
    "kohya's options": lines("{} --n ugly, blurry --w 768"),
    "A1111's options": lines('--steps 20 --prompt "{}" --negative_prompt "ugly"'),
}
TABLES = {
    "tsv": lines("{}\tAnimals", "Prompt\tCategory"),
    "csv": lines('{1},"{0}"', "id,text"),
    "titled": lines("{1};{0};;", "Prompts", "", "No.;Prompt;;"),
    "one column": lines("{}", "prompt"),
    "one quoted column": lines('"{}"', '"prompt"'),
    "joined": lines("{}\t1\n\ufeffprompt\tseed", "prompt\tseed"),
    "jsonl": "\n".join(map(json.dumps, ROWS)),
    "json strings": json.dumps(PROMPTS),
    "json rows": json.dumps(ROWS, indent=2),
    "json under a key": json.dumps({"version": 1, "data": ROWS}),
    "json column": json.dumps({"prompts": PROMPTS}),
}
FILES = [
    *((form, "Prompts.TXT") for form in LISTS | TABLES),
    *((form, "p.json" if "json" in form else "p.csv") for form in TABLES),
]


@pytest.mark.parametrize(("form", "name"), FILES)
def test_prompt_files_as_people_save_them(tmp_path, form, name):
    (tmp_path / name).write_bytes((LISTS | TABLES)[form].encode("utf-8-sig"))
    dataset = read_dataset(tmp_path / name, reads_text=True)
    assert [(x.name, x.image, x.text()) for x in dataset.examples] == [
        (x, None, x) for x in PROMPTS
    ]
    assert not dataset.skipped


def test_prompts_from_parquet_and_from_the_hub(own_hub, tmp_path):
    (folder := tmp_path / "set").mkdir()
    parquet.write_table(pyarrow.Table.from_pylist(ROWS), folder / "train.parquet")
    own_hub.publish("me/parquet", folder)
    own_hub.files["me/tsv"] = {"all.tsv": TABLES["tsv"].encode(), "notes.txt": b"by me"}
    own_hub.private["me/tsv"] = False
    for data in (folder / "train.parquet", "me/parquet", "me/tsv"):
        assert [x.text() for x in read_dataset(data, reads_text=True).examples] == PROMPTS


def test_rows_without_a_prompt_are_named(tmp_path, capsys):
    (file := tmp_path / "p.jsonl").write_text('{"prompt": null}\n{"prompt": "a"}\n{"prompt": ""}')
    skipped = {f"{file}, line 1": "has no text", f"{file}, line 3": "no prompt"}
    assert read_dataset(file, reads_text=True).skipped == skipped
    assert read_prompts(file) == ["a"]
    assert "line 1 (has no text)" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("p.txt", b" \n\n", "holds no prompts"),
        ("p.txt", "café".encode("utf-16"), "not UTF-8"),
        ("p.txt", "cafe".encode("utf-16-le"), "not UTF-8"),
        ("p.txt", "fox\ncafé".encode("cp1252"), "line 2 is not UTF-8"),
        ("p.txt", b"fine\n" + b"x" * 10_001, "line 2 is over the limit"),
        ("p.txt", b"a fox\tAnimals\na car\tVehicles", "needs a column named"),
        ("p.csv", b"id,description\n1,fox", "needs a column named"),
        ("p.csv", b"prompt,prompt\na,b", 'two columns named "prompt"'),
        ("p.csv", b"prompt,category\na fox, sitting", "line 2 has more columns"),
        ("p.json", b"[" * 100_000, "nested too deeply"),
        ("p.xlsx", b"PK", "save prompts as"),
        ("p.csv", b"file_name,text\n9.png,a", r"matches none: in .*line 2, 9\.png is missing"),
        ("p.json", b'{"images": [], "annotations": [{"bbox": []}]}', "but not captions"),
        ("a.tar", b"not a tar", "not a whole tar"),
        ("a.zip", b"not a zip", "not a whole zip"),
        ("a.parquet", b"not parquet", "not valid parquet"),
        ("images/metadata.csv", b"file_name,text\n0.png,a fox, at night", "line 2 has more col"),
        ("images/metadata.csv", b"file_name,text,,\n0.png,a cat, sitting, 4k", "line 2 has more"),
        ("images/metadata.csv", b'file_name,text\n0.png,"a fox\n1.png,b', "line 2 is not valid"),
        ("images/metadata.csv", b"file_name,text\n0.png,a\n0.png,b", "line 3 gives 0.png a second"),
        ("images/metadata.csv", b"name,text\n0.png,a", 'column named "file_name"'),
        ("images/metadata.jsonl", b'{"file_name": "0.png", "text": "a"}\n{oops', "line 2 is not"),
        ("images/metadata.jsonl", b'{"file_name": "0.png", "label": 3}', 'column named "text"'),
    ],
    ids=lambda value: str(value)[:30],
)
def test_unusable_text_names_its_cause(images, name, content, message):
    (images.parent / name).write_bytes(content)
    with pytest.raises(ToolkitError, match=message):
        read_dataset(images.parent / name, reads_text=True)


def test_a_prefix_goes_before_training_and_validation_prompts(quick, images, tmp_path, monkeypatch):
    create, seen = Validator.__init__, []
    monkeypatch.setattr(
        Validator, "__init__", lambda s, *a: create(s, *a) or seen.append(s.prompts)
    )
    short = {"data": images, "max_steps": 1, "validate_every": 1}
    prefixed = train("lcm-lora", **quick(tmp_path / "a", prompt_prefix="best, ", **short))
    with pytest.raises(ToolkitError, match=r"\(--prompt-prefix was best, \)"):
        train("lcm-lora", **quick(prefixed, **short))
    for file in images.glob("*.txt"):
        file.write_text(f"best, {file.read_text()}")
    assert_same_weights(prefixed, train("lcm-lora", **quick(tmp_path / "b", **short)))
    assert seen[0] == seen[1]
    with pytest.raises(ToolkitError, match="reads no text"):
        train("lcm-lora", **quick(tmp_path / "c", "pixel", prompt_prefix="best"))


def test_no_data_means_our_own_prompts_less_those_that_are_scored(quick, tmp_path):
    prompts, trained = read_prompts(GENERAL_PROMPTS), tmp_path / "trained.txt"
    trained.write_text("\n".join(x for index, x in enumerate(prompts) if index % 7), "utf-8")
    implicit = train(
        "lcm-lora", **quick(tmp_path / "own", data=None, max_steps=1, validate_every=1)
    )
    named = train("lcm-lora", **quick(tmp_path / "named", data=trained, max_steps=1))
    assert_same_weights(implicit, named)
    validated = json.loads((implicit / "metrics.json").read_text())["prompts"]
    request = EvaluateSettings.parse({"model": implicit, "output": tmp_path, "metrics": []})
    assert {*validated, *Evaluation(request).trial.prompts} <= set(prompts[::7])
    # Stored runs know the list by this digest, so its lines can be added to but never changed.
    dataset = read_dataset(GENERAL_PROMPTS, reads_text=True)
    assert dataset.digest().startswith("8db9683b48702d39")
    assert len(set(read_prompts(GENERAL_PROMPTS))) == 4000


def test_a_run_on_the_first_general_prompts_goes_on_with_them(quick, tmp_path, monkeypatch):
    first = tmp_path / "first.txt"
    first.write_text("\n".join(read_prompts(GENERAL_PROMPTS)[: sources.FIRST_GENERAL_PROMPTS]))
    assert read_dataset(first, reads_text=True).digest().startswith("df69095574aff99d")
    fixed = {"data": None, "learning_rate_decay": "constant", "max_samples": 4}
    with monkeypatch.context() as patch:
        former = read_dataset(first, reads_text=True)
        patch.setattr("lcm_toolkit.training.plan.built_in_prompts", lambda *_: former)
        whole = train("lcm-lora", **quick(tmp_path / "whole", max_steps=2, **fixed))
        run = train("lcm-lora", **quick(tmp_path / "run", max_steps=1, **fixed))
    record = json.loads((run / "run.json").read_text())
    del record["settings"]["prompt_prefix"]
    (run / "run.json").write_text(json.dumps(record))
    with pytest.raises(ToolkitError, match="--prompt-prefix was not given"):
        train("lcm-lora", **quick(run, max_steps=2, prompt_prefix="best", **fixed))
    assert_same_weights(whole, train("lcm-lora", **quick(run, max_steps=2, **fixed)))
