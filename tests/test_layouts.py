"""The same pictures and captions, in every layout, give the same samples."""

import io
import json
import shutil
import tarfile
import unicodedata
from collections import Counter

import pyarrow
import pytest
from pyarrow import parquet
from support import PROMPTS, assert_same_weights

from lcm_toolkit import ToolkitError, train
from lcm_toolkit.data import shards
from lcm_toolkit.data.batches import Batches
from lcm_toolkit.data.sources import GENERAL_PROMPTS, read_dataset, read_prompts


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


def to_parquet(folder, with_names=True):
    (out := folder.with_name("table") / "data").mkdir(parents=True)
    table = [
        {
            "image": {"bytes": file.read_bytes(), "path": file.name if with_names else None},
            "caption": file.with_suffix(".txt").read_text(),
        }
        for file in sorted(folder.glob("*.png"))
    ]
    for name, part in (("train-0", table[:4]), ("train-1", table[4:]), ("test-0", table[:1])):
        parquet.write_table(pyarrow.Table.from_pylist(part), out / f"{name}.parquet")
    return out.parent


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
}
# Fewer samples than there are images, so that the choice among them must agree too.
SHORT = {"max_steps": 2, "batch_size": 2}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_trains_the_same_student(quick, images, tmp_path, layout):
    pictures = [file.read_bytes() for file in sorted(images.glob("*.png"))]
    clean = train("lcm-lora", **quick(tmp_path / "clean", data=images, **SHORT))
    data = LAYOUTS[layout](images) or images
    dataset = read_dataset(data, reads_text=True)
    assert [(x.image.read_bytes(), x.text()) for x in dataset.examples] == list(
        zip(pictures, PROMPTS, strict=True)
    )
    assert not dataset.skipped
    assert_same_weights(clean, train("lcm-lora", **quick(tmp_path / "other", data=data, **SHORT)))


def test_kohya_folders_repeat_and_caption_their_images(quick, images, tmp_path, monkeypatch):
    for name, folder in (
        ("0", "6_red fox"),
        ("1", "2_whale"),
        ("2", "2024_holiday"),
        ("3", "007_bond"),
    ):
        (tmp_path / "data" / folder).mkdir(parents=True)
        shutil.copy(images / f"{name}.png", tmp_path / "data" / folder)
    dataset = read_dataset(tmp_path / "data", reads_text=True)
    assert [(x.text(), x.repeats) for x in dataset.examples] == [("whale", 2), ("red fox", 6)]
    assert list(dataset.skipped.values()) == ["no caption"] * 2
    create, epochs = Batches.__init__, []
    monkeypatch.setattr(
        Batches, "__init__", lambda self, *a: epochs.append(a[0]) or create(self, *a)
    )
    train("lcm-lora", **quick(tmp_path / "run", data=tmp_path / "data"))
    assert sorted(Counter(epochs[0]).values()) == [1, 3]


def test_a_short_run_opens_only_the_shards_that_it_needs(quick, images, tmp_path, monkeypatch):
    read, opened = shards._read_tar, []
    monkeypatch.setattr(shards, "LOOK_AHEAD", 2)
    monkeypatch.setattr(shards, "_read_tar", lambda path, *a: opened.append(path) or read(path, *a))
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


def test_sources_that_cannot_be_used_say_why(images, tmp_path):
    parquet.write_table(pyarrow.table({"url": ["x"], "caption": ["y"]}), tmp_path / "urls.parquet")
    cases = {
        tmp_path / "urls.parquet": "URLs are not fetched",
        to_tars(images).with_name("{009..012}.tar"): r"no file .*012\.tar",
        tmp_path / "{0..99999999}.tar": "at most 100,000 shards",
        "pipe:cat {0..1}.tar": "no commands or URLs",
    }
    for data, message in cases.items():
        with pytest.raises(ToolkitError, match=message):
            read_dataset(data, reads_text=True)


def test_no_data_means_our_own_prompts(quick, tmp_path):
    implicit = train("lcm-lora", **quick(tmp_path / "implicit", data=None))
    assert_same_weights(
        implicit, train("lcm-lora", **quick(tmp_path / "named", data=GENERAL_PROMPTS))
    )
    assert len(set(read_prompts(GENERAL_PROMPTS))) >= 200
