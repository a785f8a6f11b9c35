"""YAML files of settings."""

import re
from pathlib import Path
from typing import Any

import yaml

from lcm_toolkit.errors import ToolkitError
from lcm_toolkit.files import read_text

NULL = "tag:yaml.org,2002:null"


def read_config(path: str | Path) -> dict[str, Any]:
    """Names take underscores or dashes. Values stay text, and so are read exactly as flags are.

    YAML's own guesses would make `010` eight, and `yes` a number of steps.
    """
    text, depth = read_text(Path(path).expanduser()), 0
    text = re.sub(r"(?m)^([\w-]+):\xa0", r"\1: ", text)  # as copied from a web page
    try:
        for event in yaml.parse(text, yaml.SafeLoader):
            depth += isinstance(event, yaml.CollectionStartEvent)
            depth -= isinstance(event, yaml.CollectionEndEvent)
            if depth > 2:
                raise ToolkitError(f"{path} is nested over 2 deep; a setting is a value or a list.")
        root = yaml.compose(text, yaml.SafeLoader)
    except yaml.YAMLError as error:
        raise ToolkitError(f"{path} is not valid YAML: {' '.join(str(error).split())}.") from error
    if root is None or root.tag == NULL:
        return {}
    if not isinstance(root, yaml.MappingNode):
        raise ToolkitError(f"{path} must hold `name: value` lines.")
    values: dict[str, Any] = {}
    for key, node in root.value:
        where = f"{path}, line {key.start_mark.line + 1}"
        is_list = isinstance(node, yaml.SequenceNode)
        items = node.value if is_list else [node]
        if not all(isinstance(part, yaml.ScalarNode) for part in (key, *items)):
            raise ToolkitError(f"{where} must give one setting a value or a list of values.")
        if (name := key.value.lstrip("-").replace("-", "_")) in values:
            raise ToolkitError(f"{where} sets {name} a second time; keep one.")
        texts = [None if item.tag == NULL else item.value for item in items]
        values[name] = texts if is_list else texts[0]
    return values
