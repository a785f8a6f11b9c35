"""The files of a Hub data set, named as `OWNER/NAME[@REVISION][:CONFIG][:SPLIT]`.

`datasets` reads the card's configs. The files come through the Hub's cache, one shard at a time,
because its own streaming keeps nothing, and so could not resume offline.
"""

import glob
import posixpath
import re
from dataclasses import dataclass
from typing import Any

import yaml
from huggingface_hub import DatasetCard
lazy from datasets.data_files import sanitize_patterns
lazy from datasets.utils.metadata import MetadataConfigs

from lcm_toolkit.data.listing import Listing, is_image, is_packed, is_shard
from lcm_toolkit.data.splits import SPLITS, TRAIN, keep_splits, split_of
from lcm_toolkit.data.tables import TABLE_SUFFIXES
from lcm_toolkit.errors import ToolkitError, first_line
from lcm_toolkit.files import read_text
from lcm_toolkit.loaders.repository import Repository
from lcm_toolkit.loaders.source import HUB_ID

HUB_DATA = re.compile(rf"(?P<id>{HUB_ID.pattern})(?:@(?P<revision>[^:]+))?(?P<parts>(?::[^:]+)*)")
CARD = "README.md"
# More loose images than this are downloaded all at once, which is far quicker than one by one.
FEW_IMAGES = 16


@dataclass(slots=True, eq=False)
class HubFile:
    """It is downloaded when it is first opened."""

    repository: Repository
    name: str

    def read_bytes(self) -> bytes:
        return self.repository.fetch([self.name])[0].read_bytes()

    def __fspath__(self) -> str:
        return str(self.repository.fetch([self.name])[0])

    def __str__(self) -> str:
        return f"{self.repository.name}/{self.name}"


def list_hub(named: re.Match[str]) -> Listing:
    repository = Repository(named["id"], "dataset", [CARD], named["revision"])
    listing, parts = Listing(), named["parts"].split(":")[1:]
    for name in repository.files.keys() - {CARD}:
        listing.add(name, HubFile(repository, name))
    configs, default = _card_configs(repository)
    chosen = [part for part in parts if part in configs] or [*filter(None, [default])]
    if configs and not chosen:
        raise ToolkitError(
            f"{repository.name} has the configs {_some(configs)}; name one, as in "
            f"{repository.name}:{next(iter(configs))}."
        )
    splits = [part for part in parts if part not in configs]
    if configs:
        files = {*_files_of(listing, configs[name], splits, repository.name) for name in chosen}
        # Captions stay with their images, whether or not the card's patterns take them in.
        kinds = set(map(_kind, files)) - {None}
        others = (x for x in listing.files if x not in files and _kind(x) in kinds)
        listing.leave_out(others, "in another config or split")
    else:
        _keep_named_splits(listing, splits, repository.name)
    if any(map(is_shard, listing.files)):
        listing.leave_out(filter(is_image, listing.files), "a loose image beside shards")
    elif sum(map(is_image, listing.files)) > FEW_IMAGES:
        repository.fetch(list(repository.files))
    return listing


def _card_configs(repository: Repository) -> tuple[dict[str, Any], str | None]:
    """By name, and the name of the default one."""
    card = repository.folder / CARD
    text = read_text(card, "replace") if card.is_file() else ""
    if "config_name" not in text:  # which spares importing `datasets`
        return {}, None
    try:
        header = DatasetCard(text, ignore_metadata_errors=True).data
        configs = MetadataConfigs.from_dataset_card_data(header)
        return configs, configs.get_default_config_name()
    except (ValueError, TypeError, yaml.YAMLError) as error:
        raise ToolkitError(
            f"The card of {repository.name} has faulty configs: {first_line(error)}."
        ) from error


def _files_of(listing: Listing, config: dict[str, Any], splits: list[str], where: str) -> list[str]:
    def matching(patterns: list[str]) -> list[str]:
        paths = (posixpath.normpath(posixpath.join(folder, pattern)) for pattern in patterns)
        regex = re.compile("|".join(glob.translate(x, recursive=True, seps="/") for x in paths))
        return list(filter(regex.match, listing.files))

    folder = config.get("data_dir") or ""
    if not config.get("data_files"):
        inside = Listing({name: listing.files[name] for name in matching(["**"])})
        _keep_named_splits(inside, splits, where)
        files = list(inside.files)
    else:
        patterns = sanitize_patterns(config["data_files"])
        splits = splits or (list(patterns) if len(patterns) == 1 else [TRAIN])
        _check_splits(splits, list(patterns), where)
        files = matching([*patterns[split] for split in splits])
    if not files:
        raise ToolkitError(f"{where} has none of the files that its card names for this config.")
    return files


def _keep_named_splits(listing: Listing, splits: list[str], where: str) -> None:
    splits = [SPLITS.get(split, split) for split in splits]
    present = sorted(filter(None, set(map(split_of, listing.files))))
    _check_splits(splits, present or [TRAIN], where)
    keep_splits(listing, splits or [TRAIN])


def _check_splits(wanted: list[str], present: list[str], where: str) -> None:
    if unknown := [split for split in wanted if split not in present]:
        raise ToolkitError(
            f"{where} has no config or split {unknown[0]}; name one of its splits "
            f"({_some(present)}), as in {where}:{present[0]}."
        )


def _kind(name: str) -> str | None:
    if is_image(name):
        return "image"
    if is_shard(name) or is_packed(name):
        return "shard"
    return "table" if name.lower().endswith(TABLE_SUFFIXES) else None


def _some(names: Any, most: int = 12) -> str:
    return ", ".join(list(names)[:most]) + (", ..." if len(names) > most else "")
