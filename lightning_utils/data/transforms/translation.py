"""Turn a user's list of transforms into batch transforms."""

import inspect
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torchvision import transforms as v1
from torchvision.transforms import v2

from lightning_utils._common.errors import WrongTypeError, warn
from lightning_utils.data.pixels import to_bytes
from lightning_utils.data.transforms.base import BatchTransform
from lightning_utils.data.transforms.batch_forms import BATCH_FORMS, NoBatchForm, Place
from lightning_utils.data.transforms.containers import Chain, Choice, run
from lightning_utils.data.transforms.inspection import walk
from lightning_utils.data.transforms.per_image import (
    Form,
    OneDrawMixing,
    PerImage,
    borrowed_generators,
    from_any_form,
    generator_states,
    in_form,
)
from lightning_utils.data.transforms.photometric import Always
from lightning_utils.data.transforms.views import Sizing

_CHAINS = (v1.Compose, v2.Compose, nn.Sequential)
_FROM_PILLOW = (v1.ToTensor, v2.ToTensor, v1.PILToTensor, v2.PILToTensor, v2.ToImage)
_TO_DTYPE = (v1.ConvertImageDtype, v2.ConvertImageDtype, v2.ToDtype)
_NEED_FLOATS = (
    v1.Lambda,
    v2.Lambda,
    v2.Transform,
    v1.LinearTransformation,
    v2.LinearTransformation,
    v1.Normalize,
    v2.Normalize,
)
_TAKE_BYTES = {kind for api in (v1, v2) for kind in vars(api).values() if inspect.isclass(kind)} - set(_NEED_FLOATS)


def _in_levels(images: Tensor) -> Tensor:
    return to_bytes(images).float()


class Translation:
    """Follows a list as torchvision would run it, to know the form that each transform expects its image in.

    A list with `ToTensor` or `ToImage` was written for PIL images, and one without for tensors. The conversions
    themselves need not run, since a batch is converted when a transform needs it.

    Attributes:
        steps: The batch transforms.
        sample: One image, which has been through them. A transform that cannot work fails on it at once.
        notices: For each transform that has no batch form, its name and why.
        sizing: How to bring other images to the size of that sample without drawing, or None if that is not known.
    """

    def __init__(self, transforms: object, sample: Tensor, num_classes: int) -> None:
        self.sample, self.num_classes = sample, num_classes
        self.notices: list[str] = []
        everything = list(walk(transforms))
        self.form: Form = "PIL image" if any(isinstance(each, _FROM_PILLOW) for each in everything) else "uint8 tensor"
        self.states_forms = any(isinstance(each, _FROM_PILLOW + _TO_DTYPE) for each in everything)
        self._reshaping: list[tuple[Any, Form, torch.Size, torch.Size]] = []  # with its form, and both shapes
        self.steps = self._translated(transforms)
        self.sizing = self._sizing(sample.shape)

    def _translated(self, transform: Any) -> list[BatchTransform]:
        if isinstance(transform, Sequence | nn.ModuleList) or type(transform) in _CHAINS:
            return [step for each in getattr(transform, "transforms", transform) for step in self._translated(each)]
        earlier, form, shape, steps = list(self._reshaping), self.form, self.sample.shape, self._steps_of(transform)
        self._reshaping = (
            earlier if shape == self.sample.shape else [*earlier, (transform, form, shape, self.sample.shape)]
        )
        return steps

    def _sizing(self, shape: torch.Size) -> Sizing | None:
        """Each resizing scales the whole image, and a crop of the centre does the rest."""
        size, mode, is_padded_with_zeros = np.array(shape[1:], float), "bilinear", True
        for each, form, before, after in self._reshaping:
            name, ratio = type(each).__name__ if type(each) in BATCH_FORMS else "", np.divide(after[1:], before[1:])
            if name in ("Resize", "RandomResizedCrop"):
                size *= ratio if name == "Resize" else ratio.max()
                with suppress(NoBatchForm):
                    mode = Place(form, True, 0, True).resampling(each.interpolation, True)[0]
            elif name in ("Pad", "RandomCrop"):
                is_even = name == "RandomCrop" or np.size(each.padding) <= 2
                is_padded_with_zeros &= is_even and each.padding_mode == "constant" and not np.any(each.fill)
            elif name != "CenterCrop":
                return None
        crop, resized = list(self.sample.shape[1:]), size.round().astype(int).tolist()
        if not is_padded_with_zeros and np.greater(crop, resized).any():
            return None
        return Sizing(crop, None if resized == list(shape[1:]) else resized, mode)

    def _steps_of(self, transform: Any) -> list[BatchTransform]:
        kind = type(transform)
        if isinstance(transform, BatchTransform):
            return [self._tried_on_sample(transform)]
        if (form := self._converts_to(transform)) is not None:
            self.form = form
            return []
        if kind is v2.ToDtype and transform.dtype == torch.float32:  # from bytes, and without scaling
            self.form = "float tensor"
            return [self._tried_on_sample(Always(_in_levels))]
        if kind in (v1.RandomApply, v2.RandomApply):
            return [self._choice([transform.transforms, []], [transform.p, 1 - transform.p])]
        if kind in (v1.RandomChoice, v2.RandomChoice):
            return [self._choice(transform.transforms, transform.p or [1] * len(transform.transforms))]
        try:
            step = self._batch_form(transform)
        except NoBatchForm as reason:
            return [self._fallback(transform, str(reason))]
        self.form = "float tensor" if kind in (v1.Normalize, v2.Normalize) else self.form
        return [self._tried_on_sample(step)]

    def _tried_on_sample(self, step: BatchTransform) -> BatchTransform:
        """Run `step` on the sample, which its result replaces, and return `step`."""
        with borrowed_generators(), torch.no_grad():
            before, pair = generator_states(), torch.stack([self.sample] * 2)
            self.sample = run(step, pair, torch.zeros(2, dtype=torch.long), torch.Generator())[0][0]
            if generator_states() != before:
                warn(
                    f"{type(step).__name__} draws from a global generator, so its batches will change with the "
                    "number of workers. Draw from its argument, as in `torch.rand(n, generator=generator)`."
                )
        return step

    def _converts_to(self, transform: Any) -> Form | None:
        """The form that `transform` gives an image, if converting is all that it does, and else None."""
        kind = type(transform)
        if kind in (v2.Identity, v2.ToPureTensor):
            return self.form
        if kind in (v1.ToTensor, v2.ToTensor):
            return "float tensor"
        if kind in _FROM_PILLOW:
            return "float tensor" if self.form == "float tensor" else "uint8 tensor"
        if kind in (v1.ToPILImage, v2.ToPILImage) and transform.mode is None:
            return "PIL image"
        if kind in _TO_DTYPE and transform.dtype in (torch.float32, torch.uint8):
            form: Form = "uint8 tensor" if transform.dtype == torch.uint8 else "float tensor"
            return form if getattr(transform, "scale", True) or form == self.form else None
        return None

    def _choice(self, branches: Sequence[Any], weights: Sequence[float]) -> BatchTransform:
        before, chains = (self.form, self.sample), []
        for branch in branches:
            self.form, self.sample = before
            chains.append(Chain(self._translated(branch)))
        return Choice(chains, weights)

    def _batch_form(self, transform: Any) -> BatchTransform:
        if (make := BATCH_FORMS.get(type(transform))) is None:
            raise NoBatchForm("it is a subclass" if isinstance(transform, tuple(BATCH_FORMS)) else "")
        known, options = inspect.signature(make).parameters, {}
        for name, parameter in inspect.signature(type(transform)).parameters.items():
            if name in known:
                options[name] = getattr(transform, name, None)
            elif getattr(transform, name, parameter.empty) is not parameter.default:
                raise NoBatchForm(f"it has the option `{name}`")
        return make(
            Place(self.form, self.states_forms, self.num_classes, isinstance(transform, v2.Transform)), **options
        )

    def _fallback(self, transform: Callable, reason: str) -> BatchTransform:
        """Wrap a transform that has no batch form, and note the `reason` for the user."""
        name = getattr(transform, "__name__", type(transform).__name__)
        if isinstance(transform, v2.MixUp | v2.CutMix):
            self.notices.append(f"{name} draws once for each batch, since {reason}")
            return OneDrawMixing(transform)
        self.notices.append(f"{name} runs image by image" + (f", since {reason}" if reason else ""))
        # Where the list does not tell, a function of the user's gets what a BatchTransform gets.
        takes_bytes = not _TAKE_BYTES.isdisjoint(type(transform).__mro__)
        form = self.form if self.states_forms or takes_bytes else "float tensor"
        try:
            with borrowed_generators():
                self.sample, returned = from_any_form(transform(in_form(self.sample.clone(), form)))
        except Exception as error:
            raise WrongTypeError(
                f"{name} in `augment` failed on a {form}: {error}\n"
                "A transform before a `ToTensor()` gets a PIL image, and one after it a float tensor."
            ) from error
        self.form = self.form if returned == form else returned
        return PerImage(transform, form)
