"""Sprites rendered from a fixed seed: a structured task that needs no download. The label is the heading."""

from functools import partial
from pathlib import Path

import numpy as np

from clbench.data.catalog import DATASETS
from clbench.data.dataset import Dataset
from clbench.data.images import Indices, Pixels
from clbench.data.splits import ArraySplit

SIDE = 32
SUBPIXELS = 3
HEADINGS = ("east", "north-east", "north", "north-west", "west", "south-west", "south", "south-east")
JITTER = 0.35
"""How far a sprite may turn from its heading, as a share of the angle between two headings."""


def rendered_sprites() -> Dataset:
    info, here = DATASETS["sprites"], Path(__file__)
    return Dataset(
        info.name,
        "rendered by clbench",
        HEADINGS,
        {
            "train": ArraySplit(here, partial(_render_all, info.train_count, 0), info.train_count, "train"),
            "test": ArraySplit(here, partial(_render_all, info.test_count, 1), info.test_count, "test"),
        },
    )


def _render_all(count: int, seed: int, _: Path) -> tuple[Pixels, Indices]:
    # The legacy generator's stream is frozen, so every numpy draws the same sprites.
    random = np.random.RandomState(seed)
    labels = np.arange(count) % len(HEADINGS)
    return np.stack([_render(label, random) for label in labels.tolist()]), labels


def _render(label: int, random: np.random.RandomState) -> Pixels:
    angle = 2 * np.pi * (label + random.uniform(-JITTER, JITTER)) / len(HEADINGS)
    radius = random.uniform(0.2, 0.32)
    centre = random.uniform(radius + 0.05, 0.95 - radius, size=2)
    grid = (np.arange(SIDE * SUBPIXELS) + 0.5) / (SIDE * SUBPIXELS)
    right, up = (grid[None, :] - centre[0]) / radius, (centre[1] - grid[:, None]) / radius
    ahead, aside = right * np.cos(angle) + up * np.sin(angle), abs(up * np.cos(angle) - right * np.sin(angle))
    wedge = (ahead > -0.8) & (aside < 0.3 * (1 - ahead))
    arrow = ((ahead > 0.2) & (aside < 0.8 * (1 - ahead))) | ((abs(ahead + 0.3) < 0.65) & (aside < 0.17))
    pin = (np.hypot(ahead + 0.5, aside) < 0.45) | ((abs(ahead - 0.25) < 0.75) & (aside < 0.12))
    inside = (wedge, arrow, pin)[random.randint(3)]
    cover = inside.reshape(SIDE, SUBPIXELS, SIDE, SUBPIXELS).mean(axis=(1, 3))[..., None]
    dark, light = random.uniform(0, 100, size=3), random.uniform(155, 255, size=3)
    return np.round(dark + cover * (light - dark)).astype(np.uint8)
