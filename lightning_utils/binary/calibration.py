"""Quantize a trained network without training it further."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import islice
from typing import Any

import torch
from lightning_utilities import apply_to_collection
from torch import Tensor, nn
from tqdm.auto import tqdm

from lightning_utils._common.arguments import whole_number
from lightning_utils._common.batches import CropBatch, images_of
from lightning_utils._common.errors import UsageError, WrongTypeError
from lightning_utils.binary.probe import in_eval_mode
from lightning_utils.binary.quantizers import IntegerActivation
from lightning_utils.binary.selection import Patterns, Selection
from lightning_utils.binary.training.input import QuantizedInput
from lightning_utils.binary.training.plan import Activations, Plan, Weights
from lightning_utils.binary.training.report import report_inputs, report_weights
from lightning_utils.binary.training.session import QuantizedTraining
from lightning_utils.checkpoints.description import classifiers_normalization, recall, remember
from lightning_utils.checkpoints.trained_on import marks_of
from lightning_utils.scheme.notes import Model, copy_with_notes

_VALUES = 2**19  # of each layer's inputs, over all batches
_BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)


@torch.inference_mode(False)
@torch.no_grad()
def quantize(
    model: Model,
    batches: Any,
    *,
    weights: Weights = None,
    activations: Activations = None,
    layers: Patterns | None = None,
    exclude: Patterns = (),
    binary_first: bool = False,
    binary_last: bool = False,
    max_batches: int | None = 64,
    verbose: bool = True,
) -> Model:
    """Return a copy of `model` in eval mode, with low-bit weights or inputs that are calibrated and not trained.

    The steps are chosen on `batches`, and BatchNorm's statistics are then estimated again on them. So pass shuffled
    training images, prepared as the model expects them, and never those that you will score it on.

    Args:
        model: Any module, on its device. It is not changed.
        batches: A DataModule, whose training loader is used, or any iterable. A batch is a tensor, a sequence that
            starts with one, a dict with the images, or else a dict of the model's arguments. It goes through
            Lightning's hooks for a batch's transfer, and then to the model's `forward`.
        weights: As for `Quantize`, like `activations` and the four options of the selection.
        max_batches: How many of the first batches to use, and to hold in memory. None takes all.
        verbose: Show the progress, and print what has become of the layers.

    >>> from lightning_utils import DigitsDataModule
    >>> from lightning_utils.models import ConvNet
    >>> small = quantize(ConvNet(in_channels=1), DigitsDataModule(), weights=4, activations=4, verbose=False)
    >>> len(small.features[4].weight[0].unique()) <= 16, small.features[4].input_quantizer.scheme()["bits"]
    (True, 4)
    """
    plan = Plan.of(Selection.of(layers, exclude, binary_first, binary_last), weights, activations)
    small = copy_with_notes(model)
    training = QuantizedTraining._of(small, plan, None)
    with _as_if_trained(small):
        training.attach()
    try:
        small.eval()
        chosen, taken = training._attached("quantize"), _inputs(small, batches, max_batches)
        kept = [weight for weight in chosen.weights if weight.is_baked]
        chosen.put_baked({weight: weight.baked_values() for weight in chosen.quantizing()})
        if chosen.inputs:
            _calibrate(small, chosen.inputs, tqdm(taken, "Calibrating", unit=" batches", disable=not verbose))
        if _batch_norms(small):
            _run(small, tqdm(taken, "Estimating BatchNorm", unit=" batches", disable=not verbose))
        chosen.put_baked({})
        if verbose:
            print(f"{report_weights(chosen, plan, kept)}\n{report_inputs(chosen)}".strip())
    finally:
        training.detach()
    remember(small, recall(model), marks_of(small), classifiers_normalization(model))
    return small


@contextmanager
def _as_if_trained(small: nn.Module) -> Iterator[None]:
    """The default selection leaves frozen parts alone, which is no help with a model that is all frozen."""
    is_frozen = not any(parameter.requires_grad for parameter in small.parameters())
    if is_frozen:
        for parameter in small.parameters():
            parameter.requires_grad_(parameter.is_floating_point())
    yield
    if is_frozen:
        small.requires_grad_(False)


def _inputs(model: nn.Module, batches: Any, count: int | None) -> list[Any]:
    """What the model gets of the first batches, on the CPU."""
    owners = [batches, model]
    if hasattr(type(batches), "train_dataloader"):
        batches.prepare_data()
        batches.setup("fit")
        batches = batches.train_dataloader()
    if isinstance(batches, Tensor | Mapping) or not isinstance(batches, Iterable):
        raise WrongTypeError(
            f"`batches` must be a DataModule, a loader or a list of batches, got a {type(batches).__name__}. For one "
            "batch, pass `[batch]`."
        )
    if not (taken := list(islice(batches, None if count is None else whole_number("max_batches", count)))):
        raise UsageError("`batches` is empty, so there is nothing to calibrate on. Pass some of the training batches.")
    inputs = [_input(_transferred(batch, owners, next(model.parameters()).device)) for batch in taken]
    return _without_short_ones(inputs) if _batch_norms(model) else inputs


def _transferred(batch: Any, owners: list[Any], device: torch.device) -> Any:
    """As a Trainer would, call the DataModule's hook if it has its own, and else the module's."""

    def own(name: str) -> Any:
        methods = (getattr(owner, name) for owner in owners if hasattr(type(owner), name))
        return next((method for method in methods if not method.__module__.startswith("lightning.")), None)

    before, transfer, after = map(
        own, ("on_before_batch_transfer", "transfer_batch_to_device", "on_after_batch_transfer")
    )
    batch = before(batch, 0) if before else batch
    batch = transfer(batch, device, 0) if transfer else apply_to_collection(batch, Tensor, Tensor.to, device)
    return after(batch, 0) if after else batch


def _input(batch: Any) -> Any:
    return apply_to_collection(
        batch.plain_images if isinstance(batch, CropBatch) else images_of(batch), Tensor, Tensor.cpu
    )


def _without_short_ones(inputs: list[Any]) -> list[Any]:
    """The statistics of a few images are not the data's, so such a batch joins its neighbour."""
    if not all(isinstance(x, Tensor) and x.shape[1:] == inputs[0].shape[1:] for x in inputs):
        return inputs
    longest, joined = max(map(len, inputs)), inputs[:1]
    enough = longest / 2 if longest >= 4 else 32
    for x in inputs[1:]:
        joined.append(torch.cat([joined.pop(), x]) if len(joined[-1]) < enough else x)
    return [*joined[:-2], torch.cat(joined[-2:])] if len(joined[-1]) < enough else joined


def _calibrate(model: nn.Module, inputs: Sequence[QuantizedInput], batches: Any) -> None:
    """Our own steps are chosen on a sample of all batches. Another quantizer gets the first input as it comes."""
    seen: dict[QuantizedInput, list[Tensor]] = {}
    generator = torch.Generator().manual_seed(0)

    def note(input: QuantizedInput, layer: nn.Module, args: Any, kwargs: Any) -> None:
        x = next(iter([*args, *kwargs.values()]))
        if type(input.quantizer) is not IntegerActivation:
            seen.setdefault(input, [x.clone()])
        elif x.numel():
            places = torch.randint(x.numel(), (-(-_VALUES // len(batches)),), generator=generator)
            seen.setdefault(input, []).append(x.flatten() if x.numel() <= len(places) else x.flatten()[places])

    with ExitStack() as hooks:
        for input in inputs:
            hooks.enter_context(input.layer.register_forward_pre_hook(partial(note, input), with_kwargs=True))
        _run(model, batches)
    for input, values in seen.items():
        input.calibrate(torch.cat(values))


def _batch_norms(model: nn.Module) -> list[Any]:
    return [module for module in model.modules() if isinstance(module, _BATCH_NORMS) and module.track_running_stats]


def _run(model: nn.Module, batches: Iterable[Any]) -> None:
    """Call the model as in evaluation, but let each BatchNorm that it calls take the statistics of these batches."""
    weight, images = next(model.parameters()), Counter[nn.Module]()

    def restart(norm: Any, args: Any) -> None:
        if not norm.training:
            undo.callback(setattr, norm, "momentum", norm.momentum)
            norm.reset_running_stats()
            norm.training = True
        images[norm] += len(args[0])
        norm.momentum = len(args[0]) / images[norm]

    def moved(x: Any) -> Any:
        return x.to(weight.device, weight.dtype if x.is_floating_point() else None) if isinstance(x, Tensor) else x

    with in_eval_mode(model), ExitStack() as undo:
        for norm in _batch_norms(model):
            undo.enter_context(norm.register_forward_pre_hook(restart))
        for x in batches:
            if isinstance(x, Mapping):
                model(**{name: moved(value) for name, value in x.items()})
            else:
                model(moved(x))
