"""The methods that train from scratch, on Fashion-MNIST with one network and equal samples.

    python -m benchmarks.fashion --output FOLDER [--contenders NAME ...] [--seeds N ...]

A contender is a method, with any changes of setting: `meanflow,path=cosine`. Pictures are shrunk
to 16 px, which one core can learn in minutes. The distance is the Fréchet distance to the test
set, on the 64 features of a small classifier. Each result is kept in FOLDER, so that runs can be
split over cores; the table and the sheet show all that is there.
It needs Debian's dataset-fashion-mnist.
"""

import argparse
import gzip
import json
import statistics
import tempfile
from collections import defaultdict
from pathlib import Path

import numpy as np
import torch
import yaml
from PIL import Image
from torch import Tensor, nn

import lcm_toolkit
from benchmarks.harness import print_table
from benchmarks.random_models import MODELS
from lcm_toolkit.evaluation.distances import frechet_distance
from lcm_toolkit.evaluation.results import Row
from lcm_toolkit.evaluation.sheets import COLUMNS, contact_sheet

SOURCE = Path("/usr/share/datasets/fashion-mnist")
CLASSES = "top trouser pullover dress coat sandal shirt sneaker bag boot".split()  # noqa: SIM905
METHODS = ["flow", "ct", "ict", "scm", "shortcut", "imm", "meanflow", "esc"]
SIDE, TRAINING_IMAGES, SAMPLES, CLASSIFIER_STEPS = 16, 20_000, 2000, 1000
COMMON = {"model": "unet-tiny", "resolution": SIDE, "channels": 1, "validate_every": 0}


def split(name: str) -> tuple[Tensor, Tensor]:
    """Grey levels and labels."""

    def numbers(kind: str, header: int) -> Tensor:
        content = gzip.decompress((SOURCE / f"{name}-{kind}-ubyte.gz").read_bytes())
        return torch.tensor(np.frombuffer(content, np.uint8, offset=header))

    levels = numbers("images-idx3", 16).view(-1, 1, 28, 28)
    levels = nn.functional.interpolate(levels, SIDE, mode="bilinear", antialias=True)
    return levels, numbers("labels-idx1", 8).long()


def class_folders() -> Path:
    folder = MODELS / "fashion"
    if not folder.exists():
        levels, labels = split("train")
        for number in range(TRAINING_IMAGES):
            path = folder / CLASSES[labels[number]] / f"{number}.png"
            path.parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(levels[number, 0].numpy()).save(path)
    return folder


def classifier() -> nn.Sequential:
    torch.manual_seed(0)
    layers: list[nn.Module] = []
    for inputs, outputs in ((1, 16), (16, 32), (32, 64)):
        layers += [nn.Conv2d(inputs, outputs, 3, 2, 1), nn.BatchNorm2d(outputs), nn.ReLU()]
    trunk = nn.Sequential(*layers, nn.Flatten(), nn.Linear(64 * 4, 64), nn.ReLU())
    network, saved = nn.Sequential(trunk, nn.Linear(64, 10)), MODELS / "fashion-classifier.pt"
    if not saved.exists():
        (levels, labels), optimiser = split("train"), torch.optim.Adam(network.parameters(), 2e-3)
        for chosen in torch.randint(len(labels), (CLASSIFIER_STEPS, 128)):
            optimiser.zero_grad()
            nn.functional.cross_entropy(network(levels[chosen] / 255), labels[chosen]).backward()
            optimiser.step()
        torch.save(network.state_dict(), saved)
    network.load_state_dict(torch.load(saved, weights_only=True))
    return network.eval().requires_grad_(False)


def measure(name: str, seed: int, options: argparse.Namespace) -> None:
    method, *changes = name.split(",")
    settings = {k: yaml.safe_load(v) for k, v in (change.split("=") for change in changes)}
    (trunk, head), labels = classifier(), torch.arange(SAMPLES) % len(CLASSES)
    real = trunk(split("t10k")[0] / 255)
    with tempfile.TemporaryDirectory() as run:
        common = COMMON | {"data": class_folders(), "max_steps": options.steps, "seed": seed}
        pipeline = lcm_toolkit.load(lcm_toolkit.train(method, output=run, **common | settings))
    pipeline.set_progress_bar_config(disable=True)
    scores = {}
    for steps in (1, 2, 4, 50) if method == "flow" else (1, 2, 4):
        call = {"num_inference_steps": steps, "generator": torch.Generator().manual_seed(0)}
        parts = ([CLASSES[label] for label in part] for part in labels.split(200))
        pictures = torch.cat([pipeline(x, output_type="pt", **call).images.cpu() for x in parts])
        features = trunk(pictures)
        match = (head(features).argmax(1) == labels).float().mean().item()
        scores[steps] = [frechet_distance(features, real), match]
        np.save(options.output / f"{name}-{seed}-{steps}.npy", pictures[:COLUMNS, 0].numpy())
    print(name, seed, {steps: round(distance, 1) for steps, (distance, _) in scores.items()})
    (options.output / f"{name}-{seed}.json").write_text(json.dumps([name, seed, scores]))


def summarise(folder: Path) -> None:
    results: dict = defaultdict(dict)
    for name, seed, scores in (json.loads(x.read_text()) for x in sorted(folder.glob("*.json"))):
        results[name][seed] = scores
    table, rows = [["", "Seeds", "1 step", "2", "4", "50", "Class match at 1 step"]], []
    for name in sorted(results, key=lambda name: METHODS.index(name.split(",")[0])):
        seeds, cells = results[name], []
        for steps in ("1", "2", "4", "50"):
            found = [scores[steps][0] for scores in seeds.values() if steps in scores]
            spread = f" ({min(found):.1f} to {max(found):.1f})" if len(found) > 1 else ""
            cells.append(f"{statistics.mean(found):.1f}{spread}" if found else "")
            if found and (name != "flow" or steps in ("1", "50")):
                levels = np.load(folder / f"{name}-{min(seeds)}-{steps}.npy") * 255
                pictures = [Image.fromarray(x.astype(np.uint8)).convert("RGB") for x in levels]
                rows.append(Row(name, "other", int(steps), int(steps), images=pictures))
        match = statistics.mean(scores["1"][1] for scores in seeds.values())
        table.append([name, str(len(seeds)), *cells, f"{match:.0%}"])
    trunk, (training, test) = classifier()[0], (split(x)[0] / 255 for x in ("train", "t10k"))
    floor = frechet_distance(trunk(training[:SAMPLES]), trunk(test))
    print_table(f"Fréchet distance; that of {SAMPLES} training images is {floor:.1f}", table)
    contact_sheet(rows, CLASSES[:COLUMNS]).save(folder / "sheet.png")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--output", type=Path, required=True)
    parser.add_argument("--contenders", nargs="*", default=METHODS)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    parser.add_argument("--steps", type=int, default=3000)
    options = parser.parse_args()
    options.output.mkdir(parents=True, exist_ok=True)
    for seed in options.seeds:
        for name in options.contenders:
            measure(name, seed, options)
    summarise(options.output)


if __name__ == "__main__":
    main()
