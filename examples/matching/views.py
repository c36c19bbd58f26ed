"""Images with landmarks: patches of scikit-image's stereo pair, or a directory with keypoints.json."""

import json
from collections import defaultdict
from dataclasses import dataclass
from itertools import cycle, islice
from pathlib import Path

import numpy as np
from PIL import Image
from skimage import color, data, feature, transform

from ..common import InputError

SIZE = 256
MIN_LANDMARKS = 4
STEREO_LANDMARKS = 10
STEREO_WINDOW = 90
STEREO_ROWS = dict(train=[(0, 130), (360, 500)], test=[(130, 250)], validation=[(250, 360)])


@dataclass
class View:
    image: np.ndarray  # (SIZE, SIZE, 3), uint8
    landmarks: np.ndarray  # (landmark, xy) in [0, 1]; landmark i is the same point in every view of a group


Groups = list[list[View]]


def stereo_groups(counts: dict[str, int]) -> dict[str, Groups]:
    """Each group is one window seen by both cameras. The splits take separate rows of the images."""
    left, right, disparity = data.stereo_motorcycle()
    corners = feature.corner_peaks(feature.corner_shi_tomasi(color.rgb2gray(left)), min_distance=3, threshold_rel=1e-3)
    shifts = disparity[tuple(corners.T)]
    in_left = corners[np.isfinite(shifts), ::-1].astype(float)
    in_right = in_left - shifts[np.isfinite(shifts), None] * [1, 0]
    random = np.random.default_rng(0)

    def groups(bands):
        half = STEREO_WINDOW / 2
        for top, bottom in cycle(bands):
            centre = random.uniform([2 * half, top + half], [left.shape[1] - half, bottom - half])
            inside = np.flatnonzero((abs(in_left - centre).max(1) < half) & (in_right[:, 0] >= 0))
            if len(inside) >= STEREO_LANDMARKS:
                chosen = random.choice(inside, STEREO_LANDMARKS, replace=False)
                cameras = (left, in_left[chosen]), (right, in_right[chosen])
                yield [distorted_view(image[top:bottom], points - [0, top], random) for image, points in cameras]

    return {split: list(islice(groups(STEREO_ROWS[split]), count)) for split, count in counts.items()}


def distorted_view(image: np.ndarray, points: np.ndarray, random: np.random.Generator) -> View:
    """A turned and sheared crop around the points; otherwise their rows alone would give the match away."""
    distort = transform.AffineTransform(rotation=random.uniform(-0.5, 0.5), shear=random.uniform(-0.3, 0.3))
    moved = distort(points)
    side = np.ptp(moved, axis=0).max() * random.uniform(1.2, 1.5)
    corner = (moved.min(0) + moved.max(0) - side) / 2
    to_view = distort + transform.AffineTransform(translation=-corner) + transform.AffineTransform(scale=SIZE / side)
    coefficients = tuple(to_view.inverse.params[:2].ravel())
    crop = Image.fromarray(image).transform(
        (SIZE, SIZE), Image.Transform.AFFINE, coefficients, Image.Resampling.BILINEAR
    )
    return View(np.array(crop), to_view(points) / SIZE)


def read_directory_groups(path: Path) -> dict[str, Groups]:
    """Each class is a group. Of its images, a fifth are for validation and a fifth for testing."""
    index = path / "keypoints.json" if path.is_dir() else path
    classes = defaultdict(list)
    try:
        for entry in json.loads(index.read_bytes()):
            classes[entry["cls"]].append(read_view(index.parent, entry))
    except (KeyError, TypeError, ValueError) as error:
        form = '[{"cls": "Car", "image": "car.jpg", "kpts": [[x, y], ...]}, ...]'
        raise InputError(f"{index} must hold {form}. {type(error).__name__}: {error}") from None
    if not classes:
        raise InputError(f"{index} lists no images")

    splits = dict(train=[], validation=[], test=[])
    random = np.random.default_rng(0)
    for name, views in classes.items():
        counts = sorted({len(view.landmarks) for view in views})
        if len(views) < 10 or len(counts) > 1 or counts[0] < MIN_LANDMARKS:
            raise InputError(
                f"{index}: class {name!r} has {len(views)} images with {counts} keypoints; "
                f"it needs 10 or more images, all with the same {MIN_LANDMARKS} or more keypoints"
            )
        random.shuffle(views)
        fifth = len(views) // 5
        splits["test"].append(views[:fifth])
        splits["validation"].append(views[fifth : 2 * fifth])
        splits["train"].append(views[2 * fifth :])
    return splits


def read_view(directory: Path, entry: dict) -> View:
    with Image.open(directory / entry["image"]) as image:
        landmarks = np.array(entry["kpts"], dtype=float) / entry.get("orig_size", image.size)
        if landmarks.ndim != 2 or not (abs(landmarks - 0.5) < 0.55).all():
            raise ValueError(f"the kpts of {entry['image']} are not pixels inside the image")
        return View(np.array(image.convert("RGB").resize((SIZE, SIZE))), landmarks)
