"""Score students of a teacher of emoji with a classifier of its own world.

    python -m benchmarks.emoji_quality STUDENT [STUDENT ...]

DINOv2's 384 features have a noise floor that hides most of the gap on so simple a teacher. This
trains a small classifier of subject and ground on the real pictures, and takes the Fréchet distance
between its 64 features at 1,000 samples. The real pictures pass through the VAE. Diversity is the
distance between two seeds of one prompt, beside the teacher's. It needs Debian's
fonts-noto-color-emoji.
"""

import argparse
import statistics
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor, nn

from benchmarks.harness import DEVICE, print_table
from benchmarks.random_models import MODELS
from lcm_toolkit.data.images import to_images, to_pixels
from lcm_toolkit.data.sources import default_prompts, read_prompts
from lcm_toolkit.evaluation.baselines import (
    Baseline,
    Trial,
    student_baselines,
    teacher_baselines,
)
from lcm_toolkit.evaluation.distances import frechet_distance
from lcm_toolkit.evaluation.results import Row
from lcm_toolkit.evaluation.sheets import COLUMNS, contact_sheet
from lcm_toolkit.families import Family, family_of
from lcm_toolkit.inference.locating import locate
from lcm_toolkit.loaders.source import ModelSource
from lcm_toolkit.models.autoencoder import Autoencoder
from lcm_toolkit.models.teacher import Teacher
from lcm_toolkit.settings import BUNDLED
from scripts.emoji_images import GROUNDS, RESOLUTION, EmojiPictures

SAMPLES, TRAINING_STEPS, KNOWN_PICTURES = 1000, 600, 8000
REFERENCES = ("teacher", "real")


def classifier_features() -> nn.Module:
    torch.manual_seed(0)
    layers: list[nn.Module] = []
    for inputs, outputs in ((3, 16), (16, 32), (32, 64), (64, 64)):
        layers += [nn.Conv2d(inputs, outputs, 3, 2, 1), nn.BatchNorm2d(outputs), nn.ReLU()]
    trunk = nn.Sequential(*layers, nn.Flatten(), nn.Linear(64 * 16, 64), nn.ReLU())
    saved = MODELS / "emoji-classifier.pt"
    if saved.exists():
        trunk.load_state_dict(torch.load(saved, weights_only=True))
        return trunk.eval()

    pictures = EmojiPictures()
    names, grounds = [name for name, _ in pictures.subjects], list(GROUNDS)
    head = nn.Linear(64, len(names) + len(grounds))
    optimiser = torch.optim.Adam([*trunk.parameters(), *head.parameters()], 2e-3)
    for _ in range(TRAINING_STEPS):
        images, captions = pictures.draw(64)
        labels = [(names.index(c[0]), grounds.index(c[2].split()[-1])) for c in captions]
        logits = head(trunk(images)).split([len(names), len(grounds)], dim=1)
        optimiser.zero_grad()
        sum(
            map(nn.functional.cross_entropy, logits, torch.tensor(labels).T, strict=True)
        ).backward()
        optimiser.step()
    saved.parent.mkdir(exist_ok=True)
    torch.save(trunk.state_dict(), saved)
    return trunk.eval()


class Scores(NamedTuple):
    to_teacher: float
    to_real: float
    prompt_match: float
    diversity: float

    def as_text(self) -> list[str]:
        return [*(f"{x:.1f}" for x in self[:2]), *(f"{x:.0%}" for x in self[2:])]


class EmojiScorer:
    """The features of the teacher's samples and of real pictures are kept between runs."""

    def __init__(self, guidance: float, family: Family | None = None) -> None:
        """`family` is that of another teacher of the same pictures."""
        self.trunk, self.guidance = classifier_features(), guidance
        bundled = ModelSource(BUNDLED)
        self.family = family or family_of(bundled)
        self.trial = Trial(read_prompts(default_prompts(bundled)), SAMPLES, RESOLUTION, 0)
        saved = MODELS / f"emoji-features-{self.family.digest()[:16]}-{self.guidance:g}.pt"
        if not saved.exists():
            torch.save(self._fixed_features(), saved)
        self.fixed = torch.load(saved, weights_only=True)
        self._draw_known()

    @torch.no_grad()
    def features(self, contender: Baseline, as_reference: bool = False) -> tuple[Tensor, Tensor]:
        """Also return the first pictures."""
        batches = [contender.generate(self.trial, x, as_reference) for x in self.trial.batches()]
        pixels = [torch.stack(list(map(to_pixels, batch))) for batch in batches]
        return torch.cat(list(map(self.trunk, pixels))), pixels[0][:COLUMNS].clone()

    @torch.no_grad()
    def _fixed_features(self) -> dict:
        scheduler = self.family.few_step_schedule(as_lora=True).scheduler
        full, *others = teacher_baselines(self.family, scheduler, self.guidance, 25, DEVICE)
        vae = Autoencoder(self.family, DEVICE)
        real = vae.decode(vae.encode(EmojiPictures().draw(SAMPLES)[0])[0]).clamp(-1, 1).cpu()
        return {
            "teacher": self.features(full, as_reference=True),
            "real": (self.trunk(real), real[:COLUMNS].clone()),
            **{(x.row.name, x.row.steps): self.features(x) for x in (full, *others)},
        }

    @torch.no_grad()
    def _draw_known(self) -> None:
        torch.manual_seed(0)
        pictures, self._captions = EmojiPictures().draw(KNOWN_PICTURES)
        self._known = torch.cat([self.trunk(part) for part in pictures.split(100)])

    def _prompt_match(self, features: Tensor) -> float:
        """The share of pictures whose prompt is true of the nearest real picture."""
        nearest = torch.cdist(features, self._known).argmin(1).tolist()
        return statistics.mean(
            self.trial.prompt(i) in self._captions[j] for i, j in enumerate(nearest)
        )

    def scores(self, features: Tensor) -> Scores:
        def spread(rows: Tensor) -> Tensor:
            period = len(self.trial.prompts)
            return (rows[period:] - rows[:-period]).norm(dim=1).mean()

        distances = (frechet_distance(features, self.fixed[name][0]) for name in REFERENCES)
        diversity = spread(features) / spread(self.fixed["teacher"][0])
        return Scores(*distances, self._prompt_match(features), diversity.item())


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("students", nargs="+", type=Path)
    parser.add_argument("--steps", type=int, nargs="+", default=[1, 2, 4])
    parser.add_argument("--guidance", type=float, default=3.0, help="of the reference teacher")
    parser.add_argument("--sheet", type=Path, help="where to save each row's first pictures")
    options = parser.parse_args()
    teacher = locate(options.students[0], {}, needs_teacher=True).teacher
    scorer = EmojiScorer(options.guidance, family_of(Teacher(teacher)))
    rows = {label: found for label, found in scorer.fixed.items() if label not in REFERENCES}
    for path in options.students:
        for contender in student_baselines(
            locate(path, {}), path.name, "student", scorer.guidance, DEVICE
        ):
            if contender.row.steps in options.steps:
                rows[path.name, contender.row.steps] = scorer.features(contender)
    table = [
        [*map(str, label), *scorer.scores(features).as_text()]
        for label, (features, _) in rows.items()
    ]
    heading = ["", "Steps", "To the teacher", "To real pictures", "Prompt match", "Diversity"]
    print_table(f"Fréchet distance, at guidance {scorer.guidance:g}", [heading, *table])
    if options.sheet:
        shown = [
            Row(name, "other", steps, steps, images=to_images(pixels))
            for (name, steps), (_, pixels) in rows.items()
            if name != "DPM-Solver++"
        ]
        contact_sheet(shown, list(map(scorer.trial.prompt, range(COLUMNS)))).save(options.sheet)


if __name__ == "__main__":
    main()
