"""Look into the transforms that a user has passed."""

from collections.abc import Iterator, Sequence

from torch import nn

from lightning_utils.data.pixels import Statistics


def walk(transform: object) -> Iterator[object]:
    """`transform`, and all that it holds if it is a list, a `Compose` or a module."""
    yield transform
    inner = transform if isinstance(transform, Sequence) else getattr(transform, "transforms", None)
    if inner is None and isinstance(transform, nn.Module):
        inner = transform.children()
    for each in inner if inner is not None and not isinstance(transform, str) else ():
        yield from walk(each)


def normalizations(transform: object) -> list[Statistics]:
    """The mean and std of each `Normalize` inside `transform`."""
    if transform is None or isinstance(transform, bool):
        return []
    from torchvision import transforms
    from torchvision.transforms import v2  # slow to import, and needed only with transforms

    return [(each.mean, each.std) for each in walk(transform) if isinstance(each, transforms.Normalize | v2.Normalize)]


def find_normalization(transform: object) -> Statistics | None:
    """The mean and std of the first `Normalize` inside `transform`, if it has one."""
    return next(iter(normalizations(transform)), None)
