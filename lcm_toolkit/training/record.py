"""run.json: what a run was started with, which inputs it read, and which files it made."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from lcm_toolkit.errors import ToolkitError
from lcm_toolkit.families import Family
from lcm_toolkit.families.sdxl import StableDiffusionXL
from lcm_toolkit.loaders.marks import relocated
from lcm_toolkit.models.teacher import Teacher
from lcm_toolkit.settings import TrainSettings, flag

FORMAT_VERSION = 2
# These change how or for how long a run goes, and so may differ when it resumes.
ADJUSTABLE = {
    *("output", "max_steps", "max_minutes", "cache_dir", "mixed_precision", "device_batch_size"),
    *("gradient_checkpointing", "attention", "checkpoint_every", "keep_checkpoints"),
    *("validate_every", "report_to", "push_to_hub", "hub_public", "dry_run", "fsdp"),
    "device_memory",
}
# These name inputs, which may move so long as their content stays the same.
LOCATIONS = (
    *("teacher", "teacher_config", "vae", "style_lora"),
    *("data", "init", "discriminator", "clip_model"),
)
# By setting, the digests of an input's parts.
type Inputs = dict[str, list[str]]


@dataclass
class RunRecord:
    """It holds local paths, so it never goes to the Hub."""

    method: str
    settings: dict[str, Any]
    # The settings that the user chose. The others keep their values if the defaults change.
    given: list[str]
    inputs: Inputs
    # The teacher's marks, and the variant of each of its components.
    sources: dict[str, Any] = field(default_factory=dict)
    variants: dict[str, str] = field(default_factory=dict)
    # The examples that the digest of the data covers.
    examples: int = 0
    # The samples that were prepared for these limits; 0 until then.
    samples: int = 0
    finished: bool = False
    # The digests of all files that the run has put in its folder, and on the Hub.
    written: list[str] = field(default_factory=list)
    uploaded: list[str] = field(default_factory=list)
    # The model card as last generated, which tells the user's edits; two while it is replaced.
    cards: list[str] = field(default_factory=list)

    def defaults(self) -> dict[str, Any]:
        chosen = ADJUSTABLE | set(self.given)
        return {name: value for name, value in self.settings.items() if name not in chosen}

    def has_budget_of(self, other: RunRecord) -> bool:
        return all(self.settings[k] == other.settings[k] for k in ("max_steps", "max_minutes"))

    def locations(self, folder: Path) -> dict[str, Any]:
        """Where its inputs are, now that the run is in `folder`."""
        then = self.settings["output"]
        return {
            name: relocated(self.settings[name], then, folder, self.sources.get(name))
            for name in LOCATIONS
            if name in self.settings
        }

    def restate(self, command: TrainSettings, samples: int) -> TrainSettings:
        """Read a command, such as one with the run's config.yaml, as the one that started it.

        `samples` is the number that the run has trained on so far.
        """
        given, places = command.model_dump(mode="json"), self.locations(command.output)
        changes = {name: x for name, x in places.items() if given.get(name) == self.settings[name]}
        if not command.init:
            changes["init"] = self.settings.get("init")
        if command.max_samples == samples and not self.settings["max_samples"]:
            changes["max_samples"] = None
        return command.model_copy(update={k: x for k, x in changes.items() if x != given.get(k)})

    def changed_inputs(self, inputs: Inputs) -> list[str]:
        """Each as a phrase. Digests that a record's format version lacked cannot differ."""
        changed = [
            name
            for name in LOCATIONS
            if any(
                not a.endswith(b)  # an earlier run's may begin with a digest of the Hub's configs
                for a, b in zip(self.inputs.get(name, []), inputs.get(name, []), strict=False)
            )
        ]
        if "style_lora" in changed or not self.settings["teacher"]:  # the teacher's digest follows
            changed = [name for name in changed if name != "teacher"] or changed
        return [f"the content of {flag(name)} has changed" for name in changed]

    def check_continued_by(self, new: RunRecord) -> None:
        def differs(name: str) -> bool:
            old, now = self.settings[name], new.settings.get(name)
            if name not in LOCATIONS:
                return old != now
            is_known = name in self.inputs and name in new.inputs
            return name != "teacher_config" and not is_known and _names(old) != _names(now)

        changed = [
            f"{flag(name)} was {_shown(self.settings[name])}"
            for name in sorted(self.settings.keys() - ADJUSTABLE)
            if differs(name)
        ]
        # The digest of the data covers the prefix, so a new prefix changes it too.
        same_data: Inputs = {"data": []} if differs("prompt_prefix") else {}
        changed += self.changed_inputs(new.inputs | same_data)
        if self.method != new.method:
            changed = [f"the method was {self.method}"]
        if changed:
            raise ToolkitError(
                f"{new.settings['output']} holds a different run ({'; '.join(changed)}); restore "
                "that to resume it, or choose another --output."
            )


def _shown(value: Any) -> Any:
    return "not given" if value in (None, [], "") else value


def _names(locations: str | list[str] | None) -> list[str]:
    return [Path(x).name for x in ([locations] if isinstance(locations, str) else locations or [])]


def migrated(stored: dict[str, Any]) -> dict[str, Any]:
    """A record of an earlier release, as one of today's."""
    stored.get("settings", {}).setdefault("prompt_prefix", "")
    if "teacher_digest" not in stored:
        return stored
    settings = stored["settings"]
    settings["style_lora"] = list(filter(None, [settings["style_lora"]]))
    settings["style_weight"] = [settings["style_weight"]]
    if settings.get("model"):
        settings["latent_shift"] = 0.0
    stored["inputs"] = {name: [stored.pop(f"{name}_digest")] for name in ("teacher", "data")}
    weighted = (StableDiffusionXL.component, "vae", *StableDiffusionXL.text_encoders)
    return stored | {"variants": dict.fromkeys(weighted, "full")}


def model_inputs(settings: TrainSettings, family: Family) -> Inputs:
    """The digests of all that a student is exported with."""
    source, inputs = family.source, {"teacher": [family.digest()]}
    if isinstance(source, Teacher):
        inputs |= {"style_lora": [source.style_digest]} if source.styles else {}
        if source.is_one_file:
            return inputs | ({"vae": [source.weights_digest("vae")]} if settings.vae else {})
        own = source.fingerprint(
            family.component, *(() if settings.vae else family.image_components)
        )
        inputs["teacher"] += [own, family.prompt_digest(), str(family.prompt_options())]
    return inputs | ({"vae": [source.fingerprint("vae")]} if settings.vae else {})
