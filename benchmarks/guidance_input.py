"""Does guidance_scale move a full student's pictures the way it moves its teacher's?

    python -m benchmarks.guidance_input STUDENT

From the same seeds, it takes the change in each picture between the two ends of the trained range.
"""

import sys

import torch
from torch import Tensor
from torch.nn.functional import cosine_similarity

from benchmarks.harness import DEVICE, print_table
from lcm_toolkit.data.images import to_pixels
from lcm_toolkit.data.sources import default_prompts, read_prompts
from lcm_toolkit.evaluation.baselines import (
    Baseline,
    Trial,
    student_baselines,
    teacher_baselines,
)
from lcm_toolkit.families import family_of
from lcm_toolkit.inference.locating import locate
from lcm_toolkit.models.teacher import Teacher

SAMPLES = 128


def main() -> None:
    student = locate(sys.argv[1], {})
    teacher, sampling = family_of(Teacher(student.teacher)), student.manifest["sampling"]
    prompts = read_prompts(default_prompts(teacher.source))[::3]
    trial, (low, high) = (
        Trial(prompts, SAMPLES, sampling["resolution"], 0),
        sampling["guidance_range"],
    )

    def change(contender: Baseline) -> Tensor:
        ends = []
        for contender.guidance in (low, high):
            pictures = (
                x for numbers in trial.batches() for x in contender.generate(trial, numbers)
            )
            ends.append(torch.stack(list(map(to_pixels, pictures))).flatten())
        return ends[1] - ends[0]

    students = student_baselines(student, "Student", "student", low, DEVICE)
    wanted = change(teacher_baselines(teacher, students[0].scheduler, high, 25, DEVICE)[0])
    rows = [["", "Cosine with the teacher's change", "Size beside the teacher's"]]
    for contender in students:
        found = change(contender)
        figures = (cosine_similarity(found, wanted, dim=0), found.norm() / wanted.norm())
        rows.append([contender.row.label, *(f"{figure:.2f}" for figure in figures)])
    print_table(f"guidance_scale {low:g} to {high:g}", rows)


if __name__ == "__main__":
    main()
