"""What every attack needs around it: gradients, a model in eval mode, and that model left as it was."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor, nn

from lightning_utils._common.batches import Served
from lightning_utils._common.checks import check_range
from lightning_utils._common.devices import to_device
from lightning_utils._common.errors import UsageError, WrongTypeError, warn
from lightning_utils._common.scores import scores_of
from lightning_utils.attacks.masking import check_no_binary_activations, repeat_doubt


def _module_of(model: Callable) -> nn.Module:
    owner = getattr(model, "__self__", model)  # a bound `forward` stands for its module
    return owner if isinstance(owner, nn.Module) else nn.Identity()


@contextmanager
def attack_mode(model: Callable, *, snapshot: bool = False) -> Iterator[None]:
    """Let gradients reach the input of `model` and nothing else, in eval mode, also under inference mode.

    With `snapshot`, its parameters, buffers and gradients are put back too, whatever the attack did.
    """
    module = _module_of(model)
    modes = {inner: inner.training for inner in module.modules()}
    parameters = {parameter: (parameter.requires_grad, parameter.grad) for parameter in module.parameters()}
    with torch.inference_mode(False), torch.enable_grad():
        state = {**dict(module.named_parameters()), **dict(module.named_buffers())} if snapshot else {}
        values = {name: tensor.detach().clone() for name, tensor in state.items()}
        try:
            module.eval()
            for parameter in parameters:
                parameter.requires_grad, parameter.grad = False, None
            yield
        finally:
            for name, value in values.items():
                path, _, attribute = name.rpartition(".")
                setattr(module.get_submodule(path), attribute, state[name])
                with torch.inference_mode(state[name].is_inference()):
                    state[name].data.copy_(value)
            for parameter, (requires_grad, grad) in parameters.items():
                parameter.requires_grad, parameter.grad = requires_grad, grad
            for inner, training in modes.items():
                inner.training = training


class Attack(ABC):
    """The base of our attacks. Call one as `attack(model, images, labels)`; to write one, define `perturb`.

    `images` are floats in [0, 1], as `(N, C, H, W)`, and so is the result. `labels` are `(N,)`, or rows of
    probabilities. The call checks the images, works under inference mode, and leaves the model as it was.

    Attributes:
        needs_gradients: Set it to False if the attack also works where gradients mislead.
        noise_draws: Set it above 1 if the attack averages over the noise that a model draws.

    >>> class Invert(Attack):
    ...     def perturb(self, model, images, labels):
    ...         return 1 - images
    >>> Invert()(nn.Flatten(), torch.zeros(1, 1, 1, 2), torch.tensor([0]))
    tensor([[[[1., 1.]]]])
    """

    needs_gradients = True
    noise_draws = 1
    _shortfall: str | None = None  # why its steps cannot reach the worst case

    def __call__(self, model: Callable[[Tensor], Tensor], images: Tensor, labels: Tensor) -> Tensor:
        """Return adversarial versions of `images`, whose true classes are `labels`, which may be soft."""
        if not images.is_floating_point():
            raise WrongTypeError(f"Attacks need floating-point images in [0, 1], got {images.dtype}.")
        is_soft = labels.is_floating_point()
        if labels.shape[:1] != images.shape[:1] or labels.ndim != 1 + is_soft:
            raise UsageError(
                f"Attacks need one integer label, or one row of probabilities, for each of the {len(images)} images, "
                f"got {labels.dtype} of shape {tuple(labels.shape)}."
            )
        if not len(images):
            return images.detach().clone()
        check_range(images, _verify_pixels)
        repeat_doubt(self._shortfall)
        if self.needs_gradients:
            check_no_binary_activations(_module_of(model))
        with attack_mode(model):
            wide = images.detach().to(torch.promote_types(images.dtype, torch.float32))
            pixels = wide.clamp(0, 1).to(images.dtype)  # mixing and resizing round a little beyond
            return self.perturb(model, pixels, (labels if is_soft else labels.long()).clone()).detach()

    @abstractmethod
    def perturb(self, model: Callable[[Tensor], Tensor], images: Tensor, labels: Tensor) -> Tensor:
        """Attack checked copies of the images, with gradients on and the model in eval mode."""

    def __repr__(self) -> str:
        options = ", ".join(f"{name}={value!r}" for name, value in vars(self).items() if not name.startswith("_"))
        return f"{type(self).__name__}({options})"


def check_budget(eps: float, norm: str) -> None:
    """Raise unless `eps` can be a budget in `norm`."""
    if norm not in ("linf", "l2"):
        raise UsageError(f'`norm` must be "linf" or "l2", got {norm!r}.')
    if norm == "linf" and eps > 1:
        raise UsageError(f"`eps` is for pixels in [0, 1], got {eps:g}. Did you mean {eps:g}/255?")


def have_one_budget(one: Callable, other: Callable) -> bool:
    """False only if both attacks state their `eps` or their `norm`, and those differ."""
    stated = ([getattr(attack, name, None) for attack in (one, other)] for name in ("eps", "norm"))
    return all(None in pair or pair[0] == pair[1] for pair in stated)


def check_reach(steps: int, step_size: float, eps: float) -> str | None:
    """Warn if the steps together are shorter than the budget, and return that warning."""
    if steps * step_size >= eps * (1 - 1e-6):
        return None
    message = (
        f"{steps} steps of {step_size:.3g} cannot cross a budget of {eps:.3g}, so this attack is weak and overstates "
        "robustness. Take more steps, or leave their size out."
    )
    warn(message)
    return message


def per_image(values: Tensor, images: Tensor) -> Tensor:
    """One value for each image, in a shape that broadcasts against `images`."""
    return values.view(-1, *[1] * (images.ndim - 1))


def _verify_pixels(low: float, high: float) -> None:
    if not (low >= -1e-5 and high <= 1 + 1e-5):
        raise UsageError(
            f"Attacks need images in [0, 1], but these range from {low:.3g} to {high:.3g}. Serve plain pixels, as "
            "with `normalize=False`, and normalize inside the model with `mean` and `std`."
        )


def run_attack(
    attack: Callable, model: nn.Module, images: Tensor, labels: Tensor, served: Served | None = None
) -> Tensor:
    """Run any attack, ours or another library's, and leave `model` and the batch exactly as they were.

    Images that a loader of ours has `served` are attacked as plain pixels, without its normalization and its noise.
    """
    if served is None:
        return _run_on_pixels(attack, model, images, labels)
    pixels, scale = images, images.new_ones(())
    if served.statistics is not None:
        with torch.inference_mode(False):
            normalize = _Normalize(served.statistics, images)
        model, pixels, scale = nn.Sequential(normalize, model), images * normalize.std + normalize.mean, normalize.std
    check_range(((pixels < -0.4) | (pixels > 1.4)).float().mean(), _verify_little_noise)
    attacked = _run_on_pixels(attack, model, clamped := pixels.clamp(0, 1), labels)
    return attacked + (pixels - clamped) if served.statistics is None else images + (attacked - clamped) / scale


class _Normalize(nn.Module):
    def __init__(self, statistics: tuple, like: Tensor) -> None:
        super().__init__()
        self.mean, self.std = (to_device(np.array(x, "f4").reshape(-1, 1, 1), like.device).to(like) for x in statistics)

    def forward(self, pixels: Tensor) -> Tensor:
        return (pixels - self.mean) / self.std


def _verify_little_noise(_: float, share: float) -> None:
    if share > 0.25:
        raise UsageError(
            f"Attacks need images in [0, 1], but {share:.0%} of these pixels lie far outside. Normalize inside the "
            "model with `mean` and `std`, or by the DataModule's `normalize=True`."
        )


def _run_on_pixels(attack: Callable, model: nn.Module, images: Tensor, labels: Tensor) -> Tensor:
    # The flag is read from the class itself, since a subclass may change the model where its base does not.
    is_harmless = vars(type(attack)).get("_leaves_the_model_alone", False)
    with attack_mode(model, snapshot=not is_harmless), _returning_scores(model):
        attacked = attack(model, images.detach().clone(), labels.clone())
    if not isinstance(attacked, Tensor) or attacked.shape != images.shape:
        got = f"shape {tuple(attacked.shape)}" if isinstance(attacked, Tensor) else type(attacked).__name__
        raise WrongTypeError(
            f"An attack must return images of shape {tuple(images.shape)}, but {attack!r} returned {got}."
        )
    return attacked.detach().to(images)


@contextmanager
def _returning_scores(model: nn.Module) -> Iterator[None]:
    """Make `model` return its scores alone, since other libraries' attacks take no mapping or tuple."""
    if isinstance(model, torch.jit.ScriptModule):  # a scripted module takes no hooks
        yield
        return
    with model.register_forward_hook(lambda _, __, output: scores_of(output)):
        yield
