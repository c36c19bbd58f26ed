"""Padded batches of image pairs, with outliers on both sides and a different size for each pair."""

import random
from dataclasses import dataclass

import torch
from tqdm import tqdm

from .features import describe
from .views import MIN_LANDMARKS, Groups

MAX_LANDMARKS, MAX_CLUTTER = 10, 5
MAX_POINTS = MAX_LANDMARKS + MAX_CLUTTER
CLUTTER_POOL = 100


@dataclass
class Batch:
    views: torch.Tensor  # (pair, side): indices into Pairs.views
    points: torch.Tensor  # (pair, side, point, xy)
    features: torch.Tensor  # (pair, side, point, feature)
    present: torch.Tensor  # (pair, side, point): False for padding
    truth: torch.Tensor  # (pair, left point, right point): 1 for a match

    @property
    def allowed(self) -> torch.Tensor:
        return self.present[:, 0, :, None] & self.present[:, 1, None, :]

    @property
    def match_counts(self) -> torch.Tensor:
        return self.truth.sum((1, 2))


class Pairs:
    """Describes each view's landmarks and a pool of random clutter once, then draws pairs from them."""

    def __init__(self, groups: Groups, backbone, device: torch.device):
        self.views = [view for group in groups for view in group]
        self.groups = torch.arange(len(self.views)).split([len(group) for group in groups])
        self.clutter_start = max(len(view.landmarks) for view in self.views)
        points = torch.rand(len(self.views), self.clutter_start + CLUTTER_POOL, 2)
        for row, view in zip(points, self.views):
            landmarks = torch.tensor(view.landmarks)
            # Clutter lies among the landmarks, so position alone does not reveal it.
            low, high = landmarks.aminmax(dim=0)
            row[:] = (low + (1.2 * row - 0.1) * (high - low)).clamp(0, 1)
            row[: len(landmarks)] = landmarks
        self.points = points.to(device)
        images = (torch.tensor(view.image, device=device) for view in tqdm(self.views, "features"))
        self.features = torch.stack([describe(backbone, image, row) for image, row in zip(images, self.points)])

    def draw(self, count: int) -> Batch:
        """Follows torch's global seed."""
        chance = random.Random(torch.randint(2**62, ()).item())
        views, slots = [], []
        for group in chance.choices(self.groups, k=count):
            views.append(chance.sample(group.tolist(), 2))
            slots.append(self.choose_points(len(self.views[views[-1][0]].landmarks), chance))
        views, slots = (torch.tensor(rows, device=self.points.device) for rows in (views, slots))
        is_landmark = (slots >= 0) & (slots < self.clutter_start)
        truth = (slots[:, 0, :, None] == slots[:, 1, None, :]) & is_landmark[:, 0, :, None]
        index = views[..., None], slots
        return Batch(views, self.points[index], self.features[index], present=slots >= 0, truth=truth.float())

    def choose_points(self, landmark_count: int, chance: random.Random) -> list[list[int]]:
        """Both sides' points, shuffled and padded with -1: shared landmarks, one-sided landmarks and clutter."""
        landmarks = chance.sample(range(landmark_count), min(landmark_count, MAX_LANDMARKS))
        shared = chance.randint(MIN_LANDMARKS, len(landmarks))
        cut = chance.randint(shared, len(landmarks))
        sides = []
        for own in landmarks[shared:cut], landmarks[cut:]:
            clutter = chance.sample(range(self.clutter_start, self.points.shape[1]), chance.randint(1, MAX_CLUTTER))
            side = landmarks[:shared] + own + clutter
            chance.shuffle(side)
            sides.append(side + [-1] * (MAX_POINTS - len(side)))
        return sides
