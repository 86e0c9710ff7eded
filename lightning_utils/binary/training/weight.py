"""One latent weight with its quantizer."""

from collections.abc import Callable, Mapping
from contextlib import nullcontext
from dataclasses import replace

import torch
from torch import Tensor, nn

from lightning_utils._common.errors import UsageError
from lightning_utils.binary.quantizers import Quantizer, straight_through
from lightning_utils.binary.training.distributed import gathered, is_sharded, write
from lightning_utils.binary.training.part import Moment, Part, same_random_numbers_afterwards
from lightning_utils.binary.training.record import Record
from lightning_utils.scheme.detection import find_levels, rounding_error, snap
from lightning_utils.scheme.layout import Layout
from lightning_utils.scheme.levels import Levels
from lightning_utils.scheme.notes import levels_of


class QuantizedWeight(Part):
    """The parameter holds either latent values, which are quantized at each use, or baked ones, which are not.

    Args:
        layers: The layers that share the weight, by name.
        keys: The weight's keys in the model's state dict.
        template: The quantizer to copy.
        moment: Where the run is.
    """

    role = "quantizer"

    def __init__(self, layers: Mapping[str, nn.Module], keys: list[str], template: Quantizer, moment: Moment) -> None:
        super().__init__(*next(iter(layers.items())), template, moment)
        self.layers, self.keys, self.layout = dict(layers), keys, Layout.of(self.layer)
        self.set_up(self.quantizer, self.filters())
        self.is_flipped = False  # its optimizer flips signs, and keeps no latent weights
        self.is_projected = False  # since its last step
        self.misses_levels = False  # the quantizer misses its levels by rounding, so evaluation must snap to them
        self.stand_in: Tensor | None = None  # the latent weight, while `binarized` has the baked one in its place
        self.handed_out: tuple[Tensor, int] | None = None  # what a state dict last got, and its version then
        self._baked: Tensor | None = None  # the parameter's values when they were found to be baked
        self._displaced: Tensor | None = None  # the latent values that a state dict has replaced since the last step

    @property
    def is_baked(self) -> bool:
        return self._baked is not None

    @property
    def quantizing(self) -> bool:
        """Whether the layers compute with other values than the parameter's."""
        return self.moment.started and self._baked is None and self.stand_in is None

    @property
    def projects(self) -> bool:
        return not self.is_flipped and type(self.quantizer).project_ is not Quantizer.project_

    def filters(self) -> Tensor:
        """All of the parameter, as (filters, inputs, *kernel)."""
        return self.layout.by_filter(gathered(self.parameter))

    def project(self) -> None:
        self.handed_out = self._displaced = None
        if self.quantizing and self.projects and not self.is_projected:
            self.is_projected, filters = True, self.filters()
            with torch.no_grad():
                self.quantizer.project_(filters)
            if self.layout.transposed or is_sharded(self.parameter):
                write(self.parameter, self.layout.as_stored(filters))

    def present(self) -> Tensor:
        """What the layers compute with now, with its gradient."""
        if self.stand_in is not None and torch.is_grad_enabled():
            return self._quantized(self.stand_in, training=False)
        return self._quantized(self.parameter, self.layer.training) if self.quantizing else self.parameter

    def _quantized(self, latent: Tensor, training: bool) -> Tensor:
        if is_sharded(latent):
            raise UsageError(
                f"Layer {self.name!r} computes with a part of its weight, as under tensor parallelism, and a quantizer "
                "needs all of it. Shard it with `fully_shard` alone, or exclude it."
            )
        if (latent.device, latent.dtype) != (self.device, self.dtype):
            self.device, self.dtype = latent.device, latent.dtype
            self.quantizer.to(latent)
        filters = self.layout.by_filter(latent)
        with nullcontext() if latent.requires_grad else torch.no_grad():  # a frozen layer's quantizer is frozen too
            quantized = self.call(filters, training)
            if self.misses_levels and not training:
                quantized = straight_through(self.on_levels(quantized.detach(), filters.detach()), quantized)
        quantized = self.layout.as_stored(quantized)
        return quantized.contiguous() if latent.is_contiguous() else quantized

    def baked_values(self, latent: Tensor | None = None) -> Tensor:
        """The quantized form that evaluation computes with, of all of the parameter or of `latent` in its place."""
        latent = gathered(self.parameter) if latent is None else latent.detach()
        with torch.inference_mode(False), torch.no_grad(), same_random_numbers_afterwards(self.device):
            quantized = self._quantized(latent.to(self.device, self.dtype, copy=True), training=False)
            return torch.empty_like(latent).copy_(quantized)

    def stated_levels(self, filters: Tensor) -> Levels | None:
        """The levels that the quantizer states for its result, `filters`."""
        if (stated := self.quantizer.integer_levels()) is None:
            return None
        integers, scales = stated
        if scales is None:
            scales = filters.flatten(1).abs().amax(1) / max(-integers[0], integers[-1])
        return Levels.even(Layout(), integers, scales.detach().reshape(-1, 1).to(filters))

    def on_levels(self, quantized: Tensor, filters: Tensor) -> Tensor:
        """`quantized` as integers times scales. A subclass may inherit a statement that its `forward` belies."""
        if (levels := self.stated_levels(quantized)) is not None:
            exact = levels.values(levels.codes(quantized))
            if ((exact - quantized).flatten(1).abs() <= rounding_error(quantized, filters)).all():
                return exact
        return snap(quantized, filters)

    def levels(self, baked: Tensor) -> Levels | None:
        """Those of the baked values."""
        if self.is_baked and (levels := levels_of(self.parameter, self.layout)) and levels.hold(baked):
            return levels
        levels = self.stated_levels(filters := self.layout.by_filter(baked))
        return (
            replace(levels, layout=self.layout) if levels and levels.hold(filters) else find_levels(baked, self.layout)
        )

    def are_baked(self, values: Tensor, record: Record | None) -> bool:
        """Whether `values` must not be quantized again: BitNet's rule, for one, would shrink them."""
        if record is not None and self.keys:
            if record.is_latent(self.keys[0], values):
                return False
            if record.is_baked(self.keys[0], values):
                return record.started  # before that, nothing was
        if self.is_flipped and bool((values.abs() == 1).all()):  # that is their latent form
            return False
        return levels_of(values, self.layout) is not None

    def review(self, record: Record | None) -> None:
        """Judge whether the parameter is baked, as anyone may have written to it."""
        values = gathered(self.parameter) if is_sharded(self.parameter) else self.parameter
        if self._baked is None or not torch.equal(self._baked.to(values.device), values):
            self.take_as(baked=self.are_baked(values, record))

    def take_as(self, *, baked: bool) -> None:
        self._baked = gathered(self.parameter).clone() if baked else None

    def load(self, load: Callable[[], None], record: Record | None) -> None:
        """Call `load`. If it brings back a state dict that was taken since the last step, its latent weight returns."""
        earlier = gathered(self.parameter).clone() if self.quantizing else None
        load()
        self.handed_out = None
        for latent in (earlier, self._displaced):
            if latent is not None and torch.equal(self.baked_values(latent), gathered(self.parameter)):
                write(self.parameter, latent)
                return self.take_as(baked=False)
        self._displaced = earlier if self._displaced is None else self._displaced
        return self.review(record)
