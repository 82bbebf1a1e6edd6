"""Tables for density benchmarks, each split into training and test rows."""

from pathlib import Path

import numpy as np
import pandas as pd
from scipy.special import logsumexp
from sklearn import datasets

NOISE = 0.05
FROM_FOLDER = ("pulsars", "wine")
NAMES = ("moons", *FROM_FOLDER, "patches", "digits", "cancer", "diabetes")


def moons_log_prob(x: np.ndarray) -> np.ndarray:
    """The true density of two moons: Gaussians along the two arcs."""
    centres = datasets.make_moons(800, shuffle=False)[0]
    parts = [
        logsumexp(-0.5 * ((rows[:, None] - centres) ** 2).sum(-1) / NOISE**2, 1)
        for rows in np.array_split(x, 50)
    ]
    return np.concatenate(parts) - np.log(len(centres) * 2 * np.pi * NOISE**2)


def _patches(rng: np.random.Generator) -> np.ndarray:
    """Disjoint 8x8 grey patches of two photographs, less their mean and last pixel."""
    images = np.stack(datasets.load_sample_images().images).astype(float)
    images = (images + rng.random(images.shape))[:, :424]
    patches = images.mean(-1).reshape(2, 53, 8, 80, 8).swapaxes(2, 3).reshape(-1, 64)
    return (patches - patches.mean(1, keepdims=True))[:, :-1]


def load(name: str, folder: Path | None) -> tuple[np.ndarray, np.ndarray, float | None]:
    """Standardised training rows, test rows, and the true test loss where it is known."""
    rng, truth = np.random.default_rng(0), None
    if name == "moons":
        train = datasets.make_moons(10_000, noise=NOISE, random_state=0)[0]
        test = datasets.make_moons(100_000, noise=NOISE, random_state=1)[0]
        truth = -moons_log_prob(test).mean() - np.log(train.std(0)).sum()
        return (train - train.mean(0)) / train.std(0), (test - train.mean(0)) / train.std(0), truth
    rows = {
        "pulsars": lambda: pd.read_csv(folder / "htru2.csv").to_numpy()[:, :8],
        "wine": lambda: pd.read_csv(folder / "winequality-white.csv", header=None).to_numpy()[
            :, :11
        ],
        "patches": lambda: _patches(rng),
        "digits": lambda: datasets.load_digits().data + rng.random((1797, 64)),
        "cancer": lambda: datasets.load_breast_cancer().data,
        "diabetes": lambda: np.delete(datasets.load_diabetes(scaled=False).data, [1, 7], 1),
    }[name]()
    rows = np.random.default_rng(0).permutation(np.unique(rows, axis=0))
    # Each method holds out its own validation rows from the first 90%.
    scaling, cut = rows[: int(0.8 * len(rows))], int(0.9 * len(rows))
    rows = (rows - scaling.mean(0)) / scaling.std(0)
    return rows[:cut], rows[cut:], truth
