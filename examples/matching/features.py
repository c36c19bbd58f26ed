"""Describe points of an image: by a frozen, pretrained ResNet-18, or by raw pixels where there is no download."""

import torch
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file
from torch.nn import functional as F

WEIGHTS = "timm/resnet18.a1_in1k"
IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


class ResNet18:
    """Runs timm's checkpoint with plain torch, since timm itself needs a torchvision built for this torch."""

    def __init__(self, device: torch.device):
        self.weights = load_file(hf_hub_download(WEIGHTS, "model.safetensors"), device=str(device))

    def __call__(self, images: torch.Tensor) -> list[torch.Tensor]:
        """The outputs of the first three stages, for images (batch, 3, height, width) in [0, 1]."""
        mean, std = images.new_tensor([IMAGENET_MEAN, IMAGENET_STD])[..., None, None]
        x = F.max_pool2d(self.convolve((images - mean) / std, "conv1", "bn1", stride=2).relu(), 3, 2, 1)
        stages = []
        for stage in range(1, 4):
            x = self.block(x, f"layer{stage}.0", stride=min(stage, 2))
            x = self.block(x, f"layer{stage}.1", stride=1)
            stages.append(x)
        return stages

    def block(self, x: torch.Tensor, name: str, stride: int) -> torch.Tensor:
        shortcut = x if stride == 1 else self.convolve(x, f"{name}.downsample.0", f"{name}.downsample.1", stride)
        x = self.convolve(x, f"{name}.conv1", f"{name}.bn1", stride).relu()
        return (self.convolve(x, f"{name}.conv2", f"{name}.bn2", stride=1) + shortcut).relu()

    def convolve(self, x: torch.Tensor, convolution: str, norm: str, stride: int) -> torch.Tensor:
        kernel = self.weights[f"{convolution}.weight"]
        statistics = (self.weights[f"{norm}.{key}"] for key in ("running_mean", "running_var", "weight", "bias"))
        return F.batch_norm(F.conv2d(x, kernel, stride=stride, padding=kernel.shape[-1] // 2), *statistics)


def pixel_patches(images: torch.Tensor) -> list[torch.Tensor]:
    """A map of the 5 by 5 blurred pixels around each position."""
    small = F.avg_pool2d(images - 0.5, 8)
    return [F.unfold(small, 5, padding=2).unflatten(2, small.shape[2:])]


def describe(backbone, image: torch.Tensor, points: torch.Tensor) -> torch.Tensor:
    """(point, feature) for a uint8 image (height, width, 3) and points (point, xy) in [0, 1]."""
    grid = 2 * points[None, None] - 1
    maps = backbone(image.permute(2, 0, 1)[None] / 255)
    sampled = [F.grid_sample(map_, grid, padding_mode="border", align_corners=False)[0, :, 0].T for map_ in maps]
    return torch.cat([F.layer_norm(part, part.shape[1:]) for part in sampled], dim=1)
