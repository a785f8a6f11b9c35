"""What the training loop and a method know of each other."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any, ClassVar, NamedTuple

lazy import torch

from lcm_toolkit.errors import ToolkitError
from lcm_toolkit.methods.defaults import COMMON, Defaults
from lcm_toolkit.settings import TrainSettings
lazy from lcm_toolkit.diffusion.guidance import Guidance
lazy from lcm_toolkit.diffusion.schedule import NoiseSchedule
lazy from lcm_toolkit.families import Condition, Family
lazy from lcm_toolkit.loaders.source import ModelSource
lazy from lcm_toolkit.methods.micro_batch import Loss, MicroBatch, Turn
lazy from lcm_toolkit.models.earlier_student import EarlierStudent
lazy from lcm_toolkit.models.networks import EXPORTED, TARGET, Networks, NetworkSpec, Weights
lazy from lcm_toolkit.models.teacher import Teacher
lazy from lcm_toolkit.runtime.size import size_of


class Progress(NamedTuple):
    """The steps that are finished, and all of the run's."""

    step: int
    total: int

    @property
    def fraction(self) -> float:
        return self.step / self.total


class Extras(NamedTuple):
    """What a method keeps in memory besides its denoisers."""

    trained_parameters: int = 0
    activations_per_sample: int = 0
    fixed_bytes: int = 0


class Outcome(NamedTuple):
    """Where a run did less than its settings suggest."""

    # Values in their place on the model card; None for one that played no part.
    settings: Mapping[str, Any] = {}
    remark: str = ""


def comes_up(number: int, ratio: float) -> bool:
    """True for an evenly spread `ratio` of the whole numbers."""
    return int((number + 1) * ratio) > int(number * ratio)


class Method(ABC):
    """A method turns a batch into a loss. Devices, logging and checkpoints are not its concern.

    It is built from resolved settings and configs, and refuses what cannot work. `prepare` later
    gives it networks. The first line of a method's docstring is its help text.
    """

    name: ClassVar[str]
    Settings: ClassVar[type[TrainSettings]] = TrainSettings
    defaults: ClassVar[Defaults] = COMMON
    # Whether its prediction and target differ by less than bf16 resolves.
    takes_small_differences: ClassVar[bool] = False
    sampling_steps: ClassVar[int] = 4

    batches_per_step = 1
    # Consecutive samples that belong together. A group of one class may be split; no other.
    group_size = 1
    groups_by_class = False
    # Whether its student may lose its variety, which validation must then watch.
    can_collapse = False
    # An open_clip model whose embeddings the conditions must also hold, as `clip`.
    extra_text_model: str | None = None

    def __init__(self, settings: Any, family: Family) -> None:
        self.settings, self.family = settings, family
        self.check_settings(settings)
        self._check_family()
        low, high = settings.guidance[0], settings.guidance[-1]
        # The guidance to distil, as the teacher applies it.
        self.guidance = family.guidance(low, high)

    @classmethod
    def check_settings(cls, settings: Any) -> None:
        """Refuse settings that contradict each other. Those left to the model may be None."""
        if settings.guidance and settings.guidance[0] > settings.guidance[-1]:
            raise ToolkitError("--guidance takes the lower end of its range first.")

    @classmethod
    def source(cls, settings: Any) -> ModelSource:
        """What the student starts from."""
        return Teacher(settings)

    @classmethod
    def resolve(cls, settings: TrainSettings, family: Family, start: EarlierStudent | None) -> Any:
        """Fill in what the user left open."""
        given, size = settings.model_dump(exclude_unset=True), size_of(family.skeleton)
        usual_rank = (cls.defaults.values(size, ()) | family.defaults)["lora_rank"]
        rank = given.get("lora_rank", usual_rank)
        if start:
            rank = start.rank_for(given.get("lora_rank"), usual_rank)
        kinds = ["distilled", "lora" if rank else "full"] if settings.teacher else ["scratch"]
        kinds += ["latent"] * bool(family.image_components)
        kinds += ["one_branch"] * (family.reads_guidance or not family.reads_text)
        values = cls.defaults.values(size, kinds) | family.defaults
        values |= {"resolution": family.native_resolution or None}
        values |= {"lora_rank": rank, "lora_alpha": rank or None}
        if not settings.teacher:
            values["latent_shift"] = family.latent_shift
        if settings.max_minutes:
            del values["max_steps"]
        return settings.parse(values | given)

    def _check_family(self) -> None:
        settings, family = self.settings, self.family
        name = settings.teacher or family.source.name
        if family.is_few_step:
            raise ToolkitError(f"{name} is already a few-step model; use its teacher instead.")
        if family.only_inpaints:
            raise ToolkitError(
                f"{name} is an inpainting model; distil a LoRA from the model that it was made "
                "from, and load that on it with base=."
            )
        if not settings.resolution or settings.resolution % family.resolution_multiple:
            raise ToolkitError(
                f"--resolution must be a multiple of {family.resolution_multiple} for {name}."
            )
        if not family.takes_prompts and max(settings.guidance) > 1:
            raise ToolkitError(
                f"{name} is unconditional, so --guidance does not apply; leave it out."
            )
        if settings.negative_prompt and max(settings.guidance) == 1:
            raise ToolkitError("--negative-prompt has no effect unless --guidance is above 1.")
        if settings.negative_prompt and not family.takes_negative_prompts:
            raise ToolkitError(f"{name} takes no --negative-prompt.")
        if len(set(settings.guidance)) > 1 and not family.takes_timestep_cond:
            raise ToolkitError(f"{name} can be given no guidance input; give --guidance one value.")
        if settings.lora_rank and len(set(settings.guidance)) > 1:
            raise ToolkitError(
                "A LoRA has no guidance input: give --guidance one value, or train all weights "
                "with the method lcm."
            )
        if settings.lora_rank and self.average_decays():
            raise ToolkitError("A LoRA keeps no average; leave out --ema-decay and --export-decay.")
        if settings.optimizer == "muon" and not settings.lora_rank:
            raise ToolkitError(
                "--optimizer muon needs a LoRA: use the method lcm-lora or --lora-rank."
            )
        if settings.quantize not in (None, "no") and not self.can_quantise:
            raise ToolkitError("--quantize is for a LoRA of a transformer; leave it out.")
        if settings.lora_alpha and not settings.lora_rank:
            raise ToolkitError("--lora-alpha needs a LoRA: use the method lcm-lora or --lora-rank.")

    # Before any weights are loaded.

    @property
    def can_quantise(self) -> bool:
        return bool(self.settings.lora_rank) and self.family.component == "transformer"

    @cached_property
    def spec(self) -> NetworkSpec:
        settings, family = self.settings, self.family
        ends = settings.guidance[0], settings.guidance[-1]
        schedule = self.student_schedule()
        # Even at one fixed guidance: the input's presence stops stock pipelines guiding again.
        is_whole = not (settings.lora_rank or schedule.reads_end)
        has_input = is_whole and family.reads_text and family.takes_timestep_cond
        return NetworkSpec(
            schedule,
            Guidance("embedded" if has_input else "baked", *ends),
            self.guidance if settings.teacher else None,
            settings.lora_rank,
            settings.lora_alpha,
            self.average_decays(),
            settings.seed,
            settings.attention,
            settings.fsdp,
            smooth_guidance=settings.guidance_boost > 1,
            quantize=None if settings.quantize == "no" else settings.quantize,
        )

    def student_schedule(self, quartered: bool = False) -> NoiseSchedule:
        if self.family.needs_flow_map_scheduler:
            raise ToolkitError(
                f"{self.settings.teacher} is a flow model, which cd, scm and meanflow distil."
            )
        return self.family.few_step_schedule(self.settings.lora_rank > 0, quartered)

    def average_decays(self) -> dict[str, float]:
        return {TARGET: self.settings.ema_decay} if self.settings.ema_decay else {}

    @property
    def forwards_per_sample(self) -> float:
        """A step's work for each sample of its batch, roughly, in forward passes of the network."""
        return 6

    @property
    def smallest_micro_batch(self) -> int:
        return 1 if self.groups_by_class else self.group_size

    def extras(self, dtype: torch.dtype) -> Extras:
        return Extras()

    def inputs(self) -> dict[str, list[str]]:
        """By setting, the digests of any other models that it reads."""
        return {}

    def batch_size_for(self, affordable_samples: Callable[[], float], processes: int) -> int:
        """The default under a time limit. Asking what that affords loads the teacher."""
        return self.settings.batch_size

    def outcome(self, log: list[dict[str, Any]]) -> Outcome:
        return Outcome()

    # Training.

    def prepare(self, networks: Networks, embed_negative: Callable[[str], Condition]) -> None:
        """Take the networks, and load whatever else the method needs."""
        self.networks, self.device = networks, networks.student.device
        networks.teacher.unconditional.update(embed_negative(self.settings.negative_prompt))

    @property
    def players(self) -> dict[str, Weights]:
        """Each gets an optimiser."""
        return {"student": self.networks.trainable}

    def stored(self) -> dict[str, dict[str, Any]]:
        """The tensors that a checkpoint must hold besides the optimisers', by file."""
        return self.players | {role: x.weights for role, x in self.networks.averages.items()}

    def checkpoint_gradients(self) -> None:
        for denoiser in filter(None, (self.networks.student, self.networks.critic)):
            denoiser.checkpoint_gradients()

    def peak_learning_rate(self, player: str) -> float:
        return self.settings.learning_rate

    def adam_betas(self, player: str) -> tuple[float, float]:
        return 0.9, 0.999

    def lr_multiplier(self, player: str, progress: Progress) -> float:
        warmup = min(1.0, (progress.step + 1) / (self.settings.warmup_steps + 1))
        decays = self.settings.learning_rate_decay == "linear"
        return warmup * (1 - progress.fraction if decays else 1)

    def turns(self, progress: Progress) -> list[Turn]:
        """At most `batches_per_step`."""
        return [Turn(tuple(self.players))]

    def singles_out(self, number: int) -> bool:
        """Whether the run's sample of this number gets a costlier treatment than the others."""
        return False

    def annealed(self, progress: Progress) -> dict[str, float]:
        """Numbers that the loss needs and that change over the run."""
        return {}

    @abstractmethod
    def loss(self, batch: MicroBatch) -> Loss:
        """On a GPU this is recorded once and replayed, so it must not read values back."""

    def target_decay(self, progress: Progress) -> float:
        return self.settings.ema_decay

    def after_step(self, progress: Progress) -> None:
        for role, average in self.networks.averages.items():
            # A young export average is shorter, so that it holds nothing of the random start.
            young = min(self.spec.averages[role], progress.step / (progress.step + 10))
            decay = young if role == EXPORTED else self.target_decay(progress)
            average.update(self.networks.trainable, decay)
