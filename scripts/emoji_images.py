"""The bundled teacher's training set: Noto Color Emoji in random poses on coloured grounds.

`python scripts/emoji_images.py FOLDER` writes 4,000 of them, with captions.
"""

import itertools
import random
import sys
import unicodedata
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageColor, ImageDraw, ImageFont
from torch import Tensor
from torch.nn import functional

DEBIAN_FONT = Path("/usr/share/fonts/truetype/noto/NotoColorEmoji.ttf")
RESOLUTION = 64
KINDS = {
    "animal": "🐶🐱🐭🐰🦊🐻🐼🐨🐯🦁🐮🐷🐸🐵🐺🦄",
    "bird": "🐔🐧🐦🐤🦆🦉🦜",
    "sea creature": "🐙🐠🐡🐳🐬🦀🐢",
    "fruit": "🍎🍏🍐🍊🍋🍌🍉🍇🍓🍒🍑🍍🥝🥑",
    "snack": "🍔🍕🍩🍪🧁🍰🌮🍟",
    "plant": "🌻🌷🌹🌺🌵🍄🍁🍀🌲🌴",
    "face": "😀😎😡😱🤓🤠🤡🤖👻👽🎃💀",
    "vehicle": "🚗🚕🚌🚒🚜🚀🚁⛵",
}
GROUNDS = {
    "white": "#f4f1ea",
    "black": "#23252e",
    "blue": "#4f9be8",
    "green": "#5fc48a",
    "yellow": "#f7dc6f",
    "orange": "#f59e5b",
    "pink": "#f5a3c4",
    "purple": "#8e6fd0",
}
# Where the Unicode name is not what anyone would type.
EVERYDAY_NAMES = {
    "😀": "grinning face",
    "😎": "cool face",
    "😡": "angry face",
    "😱": "screaming face",
    "🤓": "nerd face",
    "🤠": "cowboy",
    "👽": "alien",
    "🎃": "pumpkin",
    "🍕": "pizza",
    "🍰": "cake",
    "🚗": "car",
    "🐳": "whale",
    "🐤": "chick",
    "🐦": "songbird",
}


def name_of(emoji: str) -> str:
    return EVERYDAY_NAMES.get(emoji) or unicodedata.name(emoji).lower().removesuffix(" face")


class EmojiPictures:
    """An endless supply of captioned pictures, drawn from the global random generators."""

    def __init__(self, font_file: Path = DEBIAN_FONT) -> None:
        font = ImageFont.truetype(font_file, 109)  # the font's only bitmap size
        self.subjects = [(name_of(emoji), kind) for kind, row in KINDS.items() for emoji in row]
        self.sprites = torch.stack([_sprite(emoji, font) for emoji in "".join(KINDS.values())])
        self.grounds = torch.tensor([ImageColor.getrgb(code) for code in GROUNDS.values()]) / 255

    def vocabulary(self) -> list[str]:
        return [f"{name} {kind} on {ground}" for name, kind in self.subjects for ground in GROUNDS]

    def prompts(self) -> list[str]:
        """Every name and kind, alone and on three of the grounds."""
        subjects = [*(name for name, _ in self.subjects), *KINDS]
        grounds = itertools.cycle(GROUNDS)
        return [
            prompt
            for subject in subjects
            for prompt in (subject, *(f"{subject} on {next(grounds)}" for _ in range(3)))
        ]

    def draw(self, count: int) -> tuple[Tensor, list[list[str]]]:
        """Return pictures in [-1, 1] and, for each, every caption that is true of it."""
        subjects = torch.randint(len(self.subjects), (count,))
        grounds = torch.randint(len(GROUNDS), (count,))
        sprites = functional.grid_sample(
            self.sprites[subjects], _random_poses(count), align_corners=False
        )
        top, bottom = self.grounds[grounds][:, :, None, None] + 0.05 * torch.randn(
            2, count, 3, 1, 1
        )
        backdrop = torch.lerp(top, bottom, torch.linspace(0, 1, RESOLUTION)[:, None]).clamp(0, 1)
        pictures = sprites[:, :3] + (1 - sprites[:, 3:]) * backdrop
        captions = [
            [*self.subjects[subject], *(f"{x} on {colour}" for x in self.subjects[subject])]
            for subject, colour in zip(subjects, (list(GROUNDS)[i] for i in grounds), strict=True)
        ]
        return pictures * 2 - 1, captions


def pick_caption(captions: list[str]) -> str:
    """Choose among name, kind, name on ground and kind on ground; 10% empty, for guidance."""
    return random.choices([*captions, ""], weights=[30, 10, 40, 10, 10])[0]


def _sprite(emoji: str, font: ImageFont.FreeTypeFont) -> Tensor:
    """Render one glyph as premultiplied RGBA."""
    canvas = Image.new("RGBA", (136, 136))
    ImageDraw.Draw(canvas).text((0, 4), emoji, font=font, embedded_color=True)
    canvas = canvas.convert("RGBa").resize((80, 80), Image.Resampling.LANCZOS)
    return torch.from_numpy(np.array(canvas)).permute(2, 0, 1) / 255


def _random_poses(count: int) -> Tensor:
    angle = torch.empty(count).uniform_(-0.35, 0.35)
    shrink = torch.empty(count).uniform_(1.0, 1.25)
    mirror = torch.randint(2, (count,)) * 2 - 1
    shift = (torch.rand(2, count) * 2 - 1) * (shrink - 0.97)
    cos, sin = shrink * angle.cos(), shrink * angle.sin()
    affine = torch.stack([mirror * cos, -mirror * sin, shift[0], sin, cos, shift[1]], dim=1)
    return functional.affine_grid(
        affine.view(count, 2, 3), [count, 4, RESOLUTION, RESOLUTION], align_corners=False
    )


def write_folder(folder: Path, count: int = 4000) -> None:
    random.seed(1)
    torch.manual_seed(1)
    folder.mkdir(parents=True)
    pictures = EmojiPictures()
    for number in range(count):
        (picture,), (captions,) = pictures.draw(1)
        levels = ((picture + 1) * 127.5).round().clamp(0, 255).byte().permute(1, 2, 0)
        Image.fromarray(levels.numpy()).save(folder / f"{number:04d}.png")
        (folder / f"{number:04d}.txt").write_text(pick_caption(captions) or captions[0])


if __name__ == "__main__":
    write_folder(Path(sys.argv[1]))
