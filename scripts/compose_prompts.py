"""Compose the built-in general prompts from the model-written templates in prompt_parts.yaml.

python scripts/compose_prompts.py

It only appends. Stored runs know the list by its content, so no line may ever change.
"""

import random
import re
from pathlib import Path

import yaml

from lcm_toolkit.data.sources import GENERAL_PROMPTS, read_prompts

TOTAL = 4000
PARTS = Path(__file__).with_name("prompt_parts.yaml")
SLOT = re.compile(r"<(\w+)(?:\*(\d))?(\??)>")


def filled(template: str, parts: dict[str, list[str]], chance: random.Random) -> str:
    """`<name>` is one of that part, `<name*3>` up to three, and `<name?>` one or none."""

    def choose(slot: re.Match[str]) -> str:
        count = chance.randint(0 if slot[3] else 1, int(slot[2] or 1))
        return ", ".join(filled(x, parts, chance) for x in chance.sample(parts[slot[1]], count))

    return SLOT.sub(choose, template)


def tidied(prompt: str) -> str:
    phrases = (" ".join(phrase.split()) for phrase in prompt.split(","))
    return re.sub(
        r"\b([Aa]) (?=[aeiouAEIOU])", r"\1n ", ", ".join(dict.fromkeys(filter(None, phrases)))
    )


def main() -> None:
    written = yaml.safe_load(PARTS.read_text(encoding="utf-8"))
    parts = {name: [x.strip() for x in text.split("|")] for name, text in written["parts"].items()}
    templates, weights = zip(*written["templates"].items(), strict=True)
    prompts, chance = dict.fromkeys(read_prompts(GENERAL_PROMPTS)), random.Random(0)
    while len(prompts) < TOTAL:
        prompts[tidied(filled(chance.choices(templates, weights)[0], parts, chance))] = None
    GENERAL_PROMPTS.write_text("\n".join(prompts) + "\n", encoding="utf-8")


if __name__ == "__main__":
    main()
