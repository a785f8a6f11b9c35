"""Class folders: each image belongs to the class that its own folder names."""

import posixpath
from dataclasses import replace

from lcm_toolkit.data.examples import Dataset
from lcm_toolkit.errors import ToolkitError

MAX_CLASSES = 100_000


def labelled(dataset: Dataset, where: str) -> tuple[Dataset, list[str]]:
    """The images with their classes as captions, and all classes. One folder makes no class."""
    names = [posixpath.basename(posixpath.dirname(example.name)) for example in dataset.examples]
    classes = sorted(set(names))
    if len(classes) == 1:
        return dataset, []
    remedy = "add --no-labels to ignore the folders"
    if dataset.rest is not None or len(classes) > MAX_CLASSES:
        raise ToolkitError(f"{where} has too many images or folders to list its classes; {remedy}.")
    if "" in classes:
        loose = dataset.examples[names.index("")].name
        raise ToolkitError(
            f"{loose} is outside the class folders of {where}; move it, or {remedy}."
        )
    # A folder such as `3_dress` numbers a class here, where to kohya it would repeat images.
    pairs = zip(dataset.examples, names, strict=True)
    examples = [example._replace(caption=name, repeats=1) for example, name in pairs]
    return replace(dataset, examples=examples), classes
