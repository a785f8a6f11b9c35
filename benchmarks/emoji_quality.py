"""Score students of the bundled teacher with a classifier of its own world.

    python -m benchmarks.emoji_quality STUDENT [STUDENT ...]

DINOv2's 384 features have a noise floor that hides most of the gap on so simple a teacher. This
trains a small classifier of subject and ground on the real pictures, and takes the Fréchet distance
between its 64 features at 1,000 samples. It needs Debian's fonts-noto-color-emoji.
"""

import sys

import torch
from torch import Tensor, nn

from benchmarks.harness import DEVICE, print_table
from benchmarks.random_models import MODELS
from lcm_toolkit.data.images import to_pixels
from lcm_toolkit.data.sources import default_prompts, read_prompts
from lcm_toolkit.evaluation.contenders import (
    Contender,
    Trial,
    student_contenders,
    teacher_contenders,
)
from lcm_toolkit.evaluation.distances import frechet_distance
from lcm_toolkit.inference.loading import locate
from scripts.emoji_pictures import GROUNDS, RESOLUTION, EmojiPictures

SAMPLES, TRAINING_STEPS = 1000, 600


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
        sum(map(nn.functional.cross_entropy, logits, torch.tensor(labels).T)).backward()
        optimiser.step()
    saved.parent.mkdir(exist_ok=True)
    torch.save(trunk.state_dict(), saved)
    return trunk.eval()


def main() -> None:
    trunk, students = classifier_features(), [locate(name) for name in sys.argv[1:]]
    teacher, guidance = students[0].family, students[0].manifest["sampling"]["guidance_scale"]
    trial = Trial(read_prompts(default_prompts(teacher.source)), SAMPLES, RESOLUTION, seed=0)

    @torch.no_grad()
    def features(contender: Contender, as_reference: bool = False) -> Tensor:
        batches = (contender.draw(trial, numbers, as_reference) for numbers in trial.batches())
        return torch.cat([trunk(torch.stack(list(map(to_pixels, batch)))) for batch in batches])

    rows = {
        name: student_contenders(student, name, "student", guidance, DEVICE)
        for name, student in zip(sys.argv[1:], students, strict=True)
    }
    full, *others = teacher_contenders(
        teacher, rows[sys.argv[1]][0].scheduler, guidance, 25, DEVICE
    )
    reference = features(full, as_reference=True)
    rows = {"Undistilled": [c for c in others if c.row.role == "undistilled"], **rows}
    table = [["", "1 step", "2 steps", "4 steps"]]
    for name, contenders in rows.items():
        table.append(
            [name, *(f"{frechet_distance(features(c), reference):.1f}" for c in contenders)]
        )
    floor = frechet_distance(features(full), reference)
    print_table(
        f"Fréchet distance to the teacher at guidance {guidance:g} (floor {floor:.1f})", table
    )


if __name__ == "__main__":
    main()
