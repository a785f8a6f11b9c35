"""Prompt files, as lists or tables, less the comments and options that other tools keep in them."""

import re
from collections.abc import Iterable

from lcm_toolkit.data.examples import Dataset, Example
from lcm_toolkit.data.tables import PROMPT_COLUMNS, Row
from lcm_toolkit.errors import ToolkitError

# kohya's `a cat --n ugly --w 768`, and A1111's `--prompt "a cat" --steps 20`.
OPTIONS = re.compile(r"(?:^| )--[A-Za-z].*")
PROMPT_OPTION = re.compile(r"""(?:^| )--prompt (?:"(.*?)"|'(.*?)'(?= --|$)|(.*?)(?= --|$))""")


def prompts_in(rows: Iterable[Row]) -> Dataset:
    dataset = Dataset([])
    for row in rows:
        if row.is_line and (line := row.cells["text"].lstrip()).startswith("#"):
            if line[1:2].isalnum():  # it could have been meant as a hashtag
                dataset.skipped[row.where] = "a comment"
            continue
        try:
            prompt = _without_options(row.caption(PROMPT_COLUMNS))
        except ToolkitError as error:
            if row.is_line:
                raise
            dataset.skip(row.where, error)
            continue
        if prompt:
            dataset.examples.append(Example(prompt, None, prompt))
        else:
            dataset.skipped[row.where] = "no prompt"
    return dataset


def _without_options(text: str) -> str:
    if named := PROMPT_OPTION.search(text):
        return "".join(named.groups("")).strip()
    return OPTIONS.sub("", text)
