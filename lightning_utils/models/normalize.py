"""Normalization as a layer, so that a model's inputs and attack budgets stay in pixel units."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from lightning_utils._common.errors import UsageError

MOST_NOISE = 0.15  # the largest `share_beyond_pixels` that RandomErasing's noise gives


class NormalizeByChannelMeanStd(nn.Module):
    """Subtract `mean` and divide by `std`, channel by channel. Its state dict is that of advertorch's layer.

    >>> NormalizeByChannelMeanStd([0.5], [0.25])(torch.ones(1, 1, 1, 1))
    tensor([[[[2.]]]])
    """

    mean: Tensor
    std: Tensor

    def __init__(self, mean: Sequence[float] | Tensor, std: Sequence[float] | Tensor) -> None:
        super().__init__()
        for name, values in (("mean", mean), ("std", std)):
            buffer = torch.as_tensor(values, dtype=torch.get_default_dtype())
            self.register_buffer(name, buffer.detach().flatten().clone())
        if len(self.mean) != len(self.std):
            raise UsageError(f"`mean` has {len(self.mean)} channels and `std` has {len(self.std)}.")
        if not ((self.std > 0).all() and self.std.isfinite().all() and self.mean.isfinite().all()):
            raise UsageError(f"`std` must be above zero and both must be finite, got {self.extra_repr()}.")

    def forward(self, images: Tensor) -> Tensor:
        # Broadcasting would silently turn a grey image into a colour one. What `torch.fx` traces is no tensor.
        if isinstance(images, Tensor) and images.shape[-3:-2] != self.mean.shape:
            raise UsageError(
                f"`mean` and `std` are for {len(self.mean)} channels, "
                f"but the images (NCHW) have shape {list(images.shape)}."
            )
        return (images - self.mean[:, None, None]) / self.std[:, None, None]

    def extra_repr(self) -> str:
        return f"mean={[round(x, 4) for x in self.mean.tolist()]}, std={[round(x, 4) for x in self.std.tolist()]}"


def normalizes(model: nn.Module) -> bool:
    """Whether `model` has this layer, or advertorch's of the same name."""
    return any(type(module).__name__ == NormalizeByChannelMeanStd.__name__ for module in model.modules())


def seems_to_normalize(model: nn.Module) -> bool:
    """The same, or whether it has a `Normalize` of torchvision or of another library."""
    return any("Normaliz" in type(x).__name__ and hasattr(x, "mean") and hasattr(x, "std") for x in model.modules())


def share_beyond_pixels(images: Tensor) -> Tensor:
    """The share of the values that lie so far outside [0, 1] that little noise does, and much of a normalized image."""
    return ((images < -0.4) | (images > 1.4)).float().mean()


def refuse_to_normalize_twice(images: Tensor, layer: NormalizeByChannelMeanStd, what: str) -> None:
    """Raise if the statistics of `layer` are those of pixels in [0, 1], and `images` are clearly no such pixels."""
    is_for_pixels = (layer.mean > 0).all() & (layer.mean < 1).all() & (layer.std <= 0.5).all()
    if is_for_pixels and images.numel() and share_beyond_pixels(images) > MOST_NOISE:
        raise UsageError(
            f"{what} are for pixels in [0, 1], but these images range from {images.amin():.3g} to {images.amax():.3g}, "
            "as if they were normalized already. Serve plain pixels, or leave those out. If both are meant, put a "
            "NormalizeByChannelMeanStd in front of the network instead."
        )
