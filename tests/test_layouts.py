"""The same pictures and captions, in every layout, give the same samples."""

import io
import json
import re
import shutil
import tarfile
import unicodedata
from collections import Counter
from pathlib import Path
from unittest.mock import ANY

import pyarrow
import pytest
from pyarrow import parquet
from support import PROMPTS, assert_same_weights
lazy import datasets

from lcm_toolkit import ToolkitError, train
from lcm_toolkit.data import shards
from lcm_toolkit.data.batches import Batches
from lcm_toolkit.data.sources import read_dataset


def rows(folder, name="{}.png", text="text"):
    """Metadata rows in reverse order, taking the place of the caption files."""
    captions = sorted(folder.glob("*.txt"), reverse=True)
    found = [{"file_name": name.format(file.stem), text: file.read_text()} for file in captions]
    for file in captions:
        file.unlink()
    return found


def to_jsonl(folder, line_end="\n", **keys):
    lines = line_end.join(json.dumps(row, ensure_ascii=False) for row in rows(folder, **keys))
    (folder / "metadata.jsonl").write_bytes(lines.encode("utf-8-sig"))


def to_csv(folder, gap):
    lines = [
        f"File_Name{gap}text",
        *(f'{r["file_name"]}{gap}"{r["text"]}"{gap}' for r in rows(folder)),
        gap,
    ]
    (folder / "metadata.csv").write_bytes("\r\n".join(lines).encode("utf-8-sig"))


def rename_all(folder, change):
    for file in list(folder.iterdir()):
        (folder / change(file.name)).parent.mkdir(exist_ok=True)
        file.rename(folder / change(file.name))


def add_system_files(folder):
    (folder / "__MACOSX").mkdir()
    for name in ("._0.png", "._0.txt", ".DS_Store", "Thumbs.db", "__MACOSX/0.png"):
        (folder / name).write_bytes(b"\0\5\26\7")
    (folder / "loop").symlink_to(folder)


def as_windows_saves(folder):
    for file in folder.glob("*.txt"):
        file.write_bytes((file.read_text().replace(" ", "\r\n", 1) + " \r\n").encode("utf-8-sig"))


def decomposed_names(folder):
    to_jsonl(folder, name="é {}.png")
    rename_all(folder, lambda n: unicodedata.normalize("NFD", f"é {n}") if "png" in n else n)


def to_tars(folder, order=lambda file: file.name):
    (out := folder.with_name("shards")).mkdir()
    for shard in range(3):
        with tarfile.open(out / f"{shard + 9:03d}.tar", "w") as archive:
            for file in sorted(folder.glob(f"[{2 * shard}{2 * shard + 1}].*"), key=order):
                archive.add(file, f"./{file.name}")
            archive.addfile(tarfile.TarInfo("./._0.png"), io.BytesIO())
    return out / "{009..011}.tar"


def to_parquet(folder, with_names=True, names=("train-0", "train-1", "test-0")):
    (out := folder.with_name("table") / "data").mkdir(parents=True, exist_ok=True)
    table = [
        {
            "image": {"bytes": file.read_bytes(), "path": file.name if with_names else None},
            "caption": file.with_suffix(".txt").read_text(),
        }
        for file in sorted(folder.glob("*.png"))
    ]
    third = table[:1] if "test" in names[2] else [table.pop()]
    for name, part in zip(names, (table[:4], table[4:], third), strict=True):
        parquet.write_table(pyarrow.Table.from_pylist(part), out / f"{name}.parquet")
    return out.parent


def to_arrow(folder):
    table = datasets.Dataset.from_list(
        [
            {"control": {"bytes": b"edges"}, "photo": {"bytes": x.read_bytes()}, "Prompt": text}
            for x, text in zip(sorted(folder.glob("*.png")), PROMPTS, strict=True)
        ]
    )
    table.cast_column("photo", datasets.Image()).save_to_disk(folder.with_name("saved"))
    return next(folder.with_name("saved").glob("*.arrow"))


def table(header, row, name="metadata.csv", named=False):
    """A layout whose table has these lines. It is `named` by --data, or found in the folder."""

    def write(folder):
        lines = [row.format(x["file_name"], x["text"], folder) for x in rows(folder, "{}")]
        (folder / name).write_text("\n".join([header, *lines]))
        return folder / name if named else folder

    return write


def document(build, name="captions.json"):
    def write(folder):
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(json.dumps(build(rows(folder)), indent=2))
        return folder / name

    return write


def coco(found):
    captions = [{"image_id": n, "caption": x["text"]} for n, x in enumerate(found)]
    return {
        "images": [{"id": n, "file_name": x["file_name"]} for n, x in enumerate(found)],
        "annotations": captions + [x | {"caption": "a second"} for x in captions],
    }


def to_coco(folder):
    file = document(coco, "annotations/captions_train2017.json")(folder)
    rename_all(folder, lambda name: f"train2017/{name}" if "png" in name else name)
    return file


def to_splits(folder):
    to_csv(folder, ",")
    rename_all(folder, lambda name: f"train/{name}")
    shutil.copytree(folder / "train", folder / "test")


def with_second_lines(folder, name):
    for file in folder.glob("*.txt"):
        file.write_text(f"{file.read_text()}\r\nsome, tags\r\n")
    rename_all(folder, name)


def to_json_sidecars(folder):
    for row in rows(folder, "{}.json", "caption"):
        (folder / row.pop("file_name")).write_text(json.dumps(row))


def packed(folder, kind):
    return Path(shutil.make_archive(folder, kind, folder))


def zip_beside_its_table(folder):
    to_jsonl(folder)
    out = folder.with_name("out")
    out.mkdir()
    (folder / "metadata.jsonl").move_into(out)
    return packed(folder, "zip").move_into(out).parent


# Each rearranges the folder, or returns the new place of its contents.
LAYOUTS = {
    "jsonl": to_jsonl,
    "jsonl from Windows": lambda f: to_jsonl(f, "\r\n\r\n", name=".\\{}.png", text="Caption"),
    "csv": lambda f: to_csv(f, ","),
    "csv with semicolons": lambda f: to_csv(f, ";"),
    "metadata.parquet": lambda f: parquet.write_table(
        pyarrow.Table.from_pylist(rows(f)), f / "metadata.parquet"
    ),
    "decomposed accents": decomposed_names,
    "upper case": lambda f: rename_all(f, str.upper),
    "dots and spaces": lambda f: rename_all(f, lambda name: f"my ö v1.{name}"),
    "kohya": lambda f: rename_all(f, lambda name: "10_things/" + name.replace(".txt", ".caption")),
    ".png.txt": lambda f: rename_all(f, lambda name: name.replace(".txt", ".png.txt")),
    "system files": add_system_files,
    "Windows text": as_windows_saves,
    "tar range": to_tars,
    "tar members apart": lambda f: to_tars(f, lambda file: file.suffix).with_name("*.tar"),
    "folder of tars": lambda f: to_tars(f).parent,
    "parquet": to_parquet,
    "parquet without names": lambda f: to_parquet(f, with_names=False),
    "a subject named train": lambda f: to_parquet(f, names=("cars", "planes", "steam-train")),
    "arrow": to_arrow,
    "zip": lambda f: packed(f, "zip"),
    "tar.gz": lambda f: packed(f, "gztar"),
    "zip beside its table": zip_beside_its_table,
    "split folders": to_splits,
    "zipped split folders": lambda f: to_splits(f) or packed(f, "zip"),
    "an empty first column": table("file_name,text,caption", "{}.png,,{}"),
    "conditioning images": table("conditioning_file_name,file_name,text", "0.png,{}.png,{}"),
    "titled csv": table("My pictures\n\nfile_name,text", "{}.png,{}"),
    "sep=;": table("sep=;\nFile Name;Caption", "{}.png;{}"),
    "an index column": table(",file_name,text", "{0},{0}.png,{1}"),
    "absolute names": table("file_name,text", "{2}/{0}.png,{1}"),
    "another machine's names": table("file_name,text", r"C:\Users\me\images\{}.PNG,{}"),
    "no suffixes": table("file_name,text", "{},{}"),
    "tsv": table("image\tprompt", "{}.png\t{}", "labels.tsv"),
    "captions.txt": table("image,caption", "{}.png,{}", "captions.txt"),
    "a named table": table("filename|text", "{}.png|{}", "my list.csv", named=True),
    "json list": document(list),
    "json by name": document(lambda x: {r["file_name"]: r["text"] for r in x}),
    "kohya's json": document(lambda x: {r["file_name"][0]: {"caption": r["text"]} for r in x}),
    "json by column": document(lambda x: {k: {n: r[k] for n, r in enumerate(x)} for k in x[0]}),
    "json sidecars": to_json_sidecars,
    "COCO's file": to_coco,
    "COCO's folder": lambda f: to_coco(f).parent.parent,
    "two lines, kohya folder": lambda f: with_second_lines(f, lambda name: f"10_things/{name}"),
    "two lines, .caption": lambda f: with_second_lines(f, lambda x: x.replace("txt", "caption")),
}
# Fewer samples than there are images, so that the choice among them must agree too.
SHORT = {"max_steps": 2, "batch_size": 2}
# Recorded from the reader that stored runs used.
STREAMED = [[5, 0, 4, 1, 2, 3], [2, 0, 1, 3, 4, 5]]


def taken(data, seed=0):
    """All that a run learns from, in the order in which it takes it."""
    examples = read_dataset(data, reads_text=True, seed=seed).shuffled(seed)
    return [(x.image.read_bytes(), x.text(), x.original_size()) for x in examples]


def skipped(data, **options):
    """Reasons by the last part of each name."""
    dataset = read_dataset(data, **{"reads_text": True} | options)
    list(dataset.shuffled(0))
    return {re.split("[/:]", name)[-1]: why for name, why in dataset.skipped.items()}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_gives_the_same_samples(images, layout):
    clean = taken(images)
    assert sorted(text for _, text, _ in clean) == sorted(PROMPTS)
    data = LAYOUTS[layout](images) or images
    assert taken(data) == clean
    assert set(skipped(data).values()) <= {"in the test split"}


@pytest.mark.parametrize("layout", ["titled csv", "zip", "arrow"])
def test_the_same_samples_train_the_same_student(quick, images, tmp_path, layout):
    clean = train("lcm-lora", **quick(tmp_path / "clean", data=images, **SHORT))
    data = LAYOUTS[layout](images) or images
    assert_same_weights(clean, train("lcm-lora", **quick(tmp_path / "other", data=data, **SHORT)))


def test_kohya_folders_repeat_and_caption_their_images(quick, images, tmp_path, monkeypatch):
    others = ["2024_holiday", "007_bond", "100_PANA", "101_0304", "12_03_2024", "3_May_2021 party"]
    for number, folder in enumerate(["6_red fox", "2_1girl", *others]):
        (tmp_path / "data" / folder).mkdir(parents=True)
        shutil.copy(images / f"{min(number, 2)}.png", tmp_path / "data" / folder)
    dataset = read_dataset(tmp_path / "data", reads_text=True)
    assert [(x.text(), x.repeats) for x in dataset.examples] == [("1girl", 2), ("red fox", 6)]
    assert list(dataset.skipped.values()) == ["no caption"] * len(others)
    alone = tmp_path / "data" / "6_red fox"
    assert taken(alone) == taken(packed(alone, "zip")) == [(ANY, "red fox", None)]
    (alone.with_suffix(".zip")).unlink()
    create, epochs = Batches.__init__, []
    monkeypatch.setattr(
        Batches, "__init__", lambda self, *a: epochs.append(a[0]) or create(self, *a)
    )
    train("lcm-lora", **quick(tmp_path / "run", data=tmp_path / "data"))
    assert sorted(Counter(epochs[0]).values()) == [1, 3]


def test_every_file_is_used_or_named(images):
    for name in ("6.heic", "6.txt", "notes.md", "0.caption", "0.npz", ".7.png", "backup.zip"):
        (images / name).write_text("a")
    (images / ".old").mkdir()
    (images / "labels.csv").write_text("file_name,label\n5.png,3")
    (images / "5.txt").unlink()
    reasons = {
        "6.heic": "HEIC is not read",
        "6.txt": "no image to read",
        "notes.md": "not an image or a caption",
        "0.caption": "has another caption",
        "0.npz": "not an image or a caption",
        ".7.png": "hidden",
        ".old": "hidden",
        "backup.zip": "archive among other images",
        "labels.csv": 'needs a column named "text"',
        "5.png": "no caption",
    }
    found = skipped(images)
    assert found.keys() == reasons.keys()
    assert all(reasons[name] in found[name] for name in found)
    assert len(taken(images)) == 5


def test_files_beside_shards_are_named(images):
    folder = to_tars(images).parent
    parquet.write_table(pyarrow.table({"url": ["x"], "caption": ["y"]}), folder / "009.parquet")
    shutil.copy(images / "0.png", folder / "preview.png")
    assert taken(folder) == taken(images)
    assert skipped(folder).keys() == {"009.parquet", "preview.png"}


def test_a_row_without_a_usable_caption_costs_only_its_image(images):
    captions = [b"null", b'"caf\xe9"', rb'"cut \ud83d"', b'"%s"' % (b"x" * 10_001), b'["a", "b"]']
    lines = [b'{"file_name": "%d.png", "text": %s}' % row for row in enumerate(captions)]
    rows(images)
    lines += [b'{"file_name": "5.png"}', b'{"file_name": "old/4.png", "text": "gone"}']
    (images / "metadata.jsonl").write_bytes(b"\n".join(lines))
    assert taken(images) == [((images / "4.png").read_bytes(), "a", None)]
    table = images / "metadata.jsonl"
    assert skipped(images) == {
        "0.png": f"{table}, line 1 has no text",
        "1.png": f"{table}, line 2 is not UTF-8 text; save it as UTF-8",
        "2.png": rf"{table}, line 3 holds half of a character, '\ud83d'",
        "3.png": f"{table}, line 4 is over the limit of 10,000 characters",
        "5.png": f"{table}, line 6 has no text",
        "metadata.jsonl, line 7": "old/4.png is missing",
    }


def test_a_name_that_fits_two_images_captions_neither(images):
    rename_all(images, lambda name: name.replace("0.", "a/x.").replace("1.", "b/x."))
    (images / "metadata.csv").write_text("file_name,text\nx.png,which\n2.png,this")
    assert skipped(images)["metadata.csv, line 2"] == "x.png could be a/x.png or b/x.png"
    assert "which" not in [text for _, text, _ in taken(images)]


def test_only_a_users_own_folder_can_point_outside_itself(images, tmp_path):
    clean = taken(images)
    to_jsonl(images, name=f"{images}/{{}}.png")
    (tmp_path / "list").mkdir()
    (images / "metadata.jsonl").move_into(tmp_path / "list")
    assert taken(tmp_path / "list") == clean
    with pytest.raises(ToolkitError, match="matches none"):
        taken(packed(tmp_path / "list", "zip"))


def test_subjects_are_not_taken_for_splits(images):
    folders = ["train", "test_tube", "bullet_train", "blood test", "valley", "cat"]
    rename_all(images, lambda name: f"{folders[int(name[0])]}/test_{name}")
    assert len(taken(images)) == 6


def test_streamed_shards_keep_the_order_that_stored_runs_took(images, monkeypatch):
    monkeypatch.setattr(shards, "LOOK_AHEAD", 3)
    orders = [[PROMPTS.index(x[1]) for x in taken(f(images), 1)] for f in (to_tars, to_parquet)]
    assert orders == STREAMED


def test_a_short_run_opens_only_the_shards_that_it_needs(quick, images, tmp_path, monkeypatch):
    read, opened = shards.list_archive, []
    monkeypatch.setattr(shards, "LOOK_AHEAD", 2)
    monkeypatch.setattr(
        shards, "list_archive", lambda path, *a: opened.append(path) or read(path, *a)
    )
    run = train("lcm-lora", **quick(tmp_path / "run", data=to_tars(images), **SHORT))
    assert len(opened) == 2
    assert '"samples": 4' in (run / "run.json").read_text()


@pytest.mark.parametrize("arrange", [to_parquet, to_jsonl])
def test_hub_data_sets(own_hub, quick, images, tmp_path, arrange):
    local = train("lcm-lora", **quick(tmp_path / "local", data=images))
    own_hub.publish("someone/pictures", arrange(images) or images)
    train("lcm-lora", **quick(tmp_path / "remote", data="someone/pictures"))
    assert_same_weights(local, tmp_path / "remote")
    assert "data/test-0.parquet" not in own_hub.fetched


def card(*configs):
    return f"---\n{json.dumps({'configs': configs})}\n---\n".encode()


def test_hub_configs_splits_and_revisions(own_hub, images):
    names = ("a/train-0", "b/train-0", "a/holdout-test")
    (images.with_name("table") / "data" / "a").mkdir(parents=True)
    (images.with_name("table") / "data" / "b").mkdir()
    own_hub.publish("me/set", to_parquet(images, names=names))
    held_out = {"split": "holdout", "path": "data/a/hold*"}
    own_hub.files["old/set"] = dict(own_hub.files["me/set"])
    own_hub.tags["v1"] = "old/set"
    own_hub.files["me/set"]["README.md"] = card(
        {
            "config_name": "a",
            "data_files": [{"split": "train", "path": "data/a/train-*"}, held_out],
        },
        {"config_name": "b", "data_dir": "data/b"},
    )
    assert sorted(x[1] for x in taken("me/set:b")) == sorted(PROMPTS[4:])
    assert own_hub.fetched == {"README.md", "data/b/train-0.parquet"}
    cases = {":a": PROMPTS[:4], ":a:holdout": PROMPTS[:1], "@v1:test": PROMPTS[:1]}
    for part, captions in cases.items():
        assert sorted(x[1] for x in taken(f"me/set{part}")) == sorted(captions)
    assert taken("me/set:a:b") == taken("me/set@v1") == taken(images)
    refusals = {
        "": "has the configs a, b; name one, as in me/set:a",
        ":a:tset": r"no config or split tset.*\(train, holdout\)",
        "@v2": "has no revision",
    }
    for part, message in refusals.items():
        with pytest.raises(ToolkitError, match=message):
            taken(f"me/set{part}")


def test_a_gated_data_set_says_how_to_get_in(own_hub, images):
    own_hub.publish("me/gated", to_parquet(images))
    own_hub.gated.add("me/gated")
    with pytest.raises(ToolkitError, match="is gated: accept its terms"):
        taken("me/gated")


def test_sources_that_cannot_be_used_say_why(images, tmp_path):
    parquet.write_table(pyarrow.table({"url": ["x"], "caption": ["y"]}), tmp_path / "urls.parquet")
    (tmp_path / "cut.tar.gz").write_bytes(packed(images, "gztar").read_bytes()[:-200])
    (tmp_path / "phone").mkdir()
    (tmp_path / "phone" / "1.heic").touch()
    cases = {
        tmp_path / "cut.tar.gz": "not a whole tar",
        tmp_path / "phone": r"no usable image.*1\.heic \(HEIC is not read",
        tmp_path / "urls.parquet": "URLs are not fetched",
        to_tars(images).with_name("{009..012}.tar"): r"no file .*012\.tar",
        tmp_path / "{0..99999999}.tar": "at most 100,000 shards",
        "pipe:cat {0..1}.tar": "no commands or URLs",
    }
    for data, message in cases.items():
        with pytest.raises(ToolkitError, match=message):
            read_dataset(data, reads_text=True)
