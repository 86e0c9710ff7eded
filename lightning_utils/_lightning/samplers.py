"""The wrapper by which Lightning shares a sampler out among ranks."""

from typing import Any

from lightning.fabric.utilities.distributed import DistributedSamplerWrapper


def unwrapped(sampler: Any) -> Any:
    """The sampler that draws the order."""
    if isinstance(sampler, DistributedSamplerWrapper):
        return getattr(sampler.dataset, "_sampler", sampler)
    return sampler
