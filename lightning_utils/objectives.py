"""What `ImageClassifier` minimizes in place of the cross-entropy: any callable `(model, images, labels) -> loss`."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from os import PathLike

import torch
from torch import Tensor, nn
from torch.nn import functional

from lightning_utils._common.arguments import real_number
from lightning_utils._common.errors import UsageError, WrongTypeError, warn
from lightning_utils._common.scores import as_logits, scores_of
from lightning_utils.attacks.base import Attack, attack_mode, run_attack
from lightning_utils.attacks.gradient import PGD
from lightning_utils.binary.weights_file import WeightsFile
from lightning_utils.checkpoints.state import load_state
from lightning_utils.models.normalize import NormalizeByChannelMeanStd, normalizes

__all__ = ["TRADES", "Distillation", "Objective"]


class Objective(ABC):
    """The base of our objectives. To write one, define `__call__`; a plain function will do too.

    An Objective is no module, so a network that it holds is in no optimizer, checkpoint or selection of layers.

    >>> class ConfidencePenalty(Objective):
    ...     def __call__(self, model, images, labels):
    ...         scores = model(images)
    ...         return functional.cross_entropy(scores, labels) + 0.1 * scores.square().mean()
    """

    @abstractmethod
    def __call__(self, model: nn.Module, images: Tensor, labels: Tensor) -> Tensor:
        """Return the loss of a batch, as one number.

        Args:
            model: The classifier. It maps images to scores of shape `(N, classes)`, and normalizes them itself.
            images: `(N, C, H, W)`, as the loader or the classifier's `attack` gives them.
            labels: `int64` of shape `(N,)`, or probabilities of shape `(N, classes)`.
        """


class Distillation(Objective):
    """Learn a teacher's probabilities (Hinton et al., 2015).

    With the temperature `T`, the teacher's term is `-T**2 * sum(softmax(teacher / T) * log_softmax(student / T))`,
    averaged over the batch. The loss is `1 - label_weight` times that, plus `label_weight` times the cross-entropy.

    Args:
        teacher: A network that gets the same images as the classifier, before their normalization. It runs in eval
            mode, on their device.
        weights: A checkpoint, a state dict or a packed file for the teacher, which is read at the first step. If it
            holds a normalization, the teacher gets that too.
        temperature: Both networks' scores are divided by it.
        label_weight: The share of the loss that follows the labels, from 0 to 1.
        mean: With `std`, a normalization for a teacher that has none, inside or in `weights`.
        std: See `mean`.

    >>> from lightning_utils import ImageClassifier
    >>> from lightning_utils.models import ConvNet
    >>> teacher = ConvNet(width=64)  # trained, or loaded by `weights=`
    >>> student = ImageClassifier(ConvNet(), num_classes=10, objective=Distillation(teacher, temperature=2))
    """

    def __init__(
        self,
        teacher: nn.Module,
        *,
        weights: str | PathLike | None = None,
        temperature: float = 1.0,
        label_weight: float = 0.0,
        mean: Sequence[float] | None = None,
        std: Sequence[float] | None = None,
    ) -> None:
        if not isinstance(teacher, nn.Module):
            raise WrongTypeError(f"`teacher` must be a network, got {teacher!r:.80}. A file goes into `weights`.")
        if (mean is None) != (std is None):
            raise UsageError("Pass both `mean` and `std`, or neither.")
        if not real_number("temperature", temperature):
            raise UsageError("`temperature` must be above 0.")
        self.teacher, self.weights, self.temperature = teacher, weights, float(temperature)
        self.label_weight = real_number("label_weight", label_weight, 1)
        self._normalize = None if mean is None or std is None else NormalizeByChannelMeanStd(mean, std)
        self._ready: nn.Module | None = None  # the teacher with its weights and its normalization
        self._place: tuple[torch.device, torch.dtype] | None = None

    def __call__(self, model: nn.Module, images: Tensor, labels: Tensor) -> Tensor:
        with torch.no_grad():
            teacher_scores = as_logits(scores_of(self._teacher_for(model, images)(images)))
        scores = _in_full_precision(model(images))
        if teacher_scores.shape != scores.shape:
            raise UsageError(
                f"The teacher gives scores of shape {tuple(teacher_scores.shape)}, and the student "
                f"{tuple(scores.shape)}. Both must have the data's classes."
            )
        temperature = self.temperature
        loss = temperature**2 * functional.cross_entropy(
            scores / temperature, (teacher_scores / temperature).softmax(1)
        )
        if not self.label_weight:
            return loss
        return (1 - self.label_weight) * loss + self.label_weight * functional.cross_entropy(scores, labels)

    def _teacher_for(self, model: nn.Module, images: Tensor) -> nn.Module:
        if self._ready is None:
            self._ready = self._prepared(model)
        if self._place != (images.device, images.dtype):
            self._place = images.device, images.dtype
            self._ready.to(*self._place)
        return self._ready.eval()

    def _prepared(self, model: nn.Module) -> nn.Module:
        teacher, normalize = self.teacher, self._normalize
        if not set(teacher.parameters()).isdisjoint(model.parameters()):
            raise UsageError("The teacher shares weights with the student. Give it a `copy.deepcopy` of the network.")
        if self.weights is not None:
            state, statistics = WeightsFile.read(self.weights).to_score().apart_from_normalization(teacher)
            if statistics is not None and normalize is not None:
                raise UsageError(f"{self.weights} holds the teacher's normalization, so leave out `mean` and `std`.")
            load_state(teacher, state, self.weights)
            normalize = normalize if statistics is None else NormalizeByChannelMeanStd(*statistics)
        if normalize is not None and normalizes(teacher):
            raise UsageError("The teacher has a normalization layer, so `mean` and `std` would normalize twice.")
        if normalize is None and normalizes(model) and not normalizes(teacher):
            warn(
                "The student normalizes its images, but the teacher gets them in [0, 1]. Give Distillation the `mean` "
                "and `std` that the teacher was trained with, or `mean=[0, 0, 0], std=[1, 1, 1]` for none."
            )
        return teacher if normalize is None else nn.Sequential(normalize, teacher)


class TRADES(Objective):
    """Trade accuracy for robustness (Zhang et al., 2019): `cross_entropy(clean) + beta * KL(clean || attacked)`.

    Args:
        attack: Finds the images that raise the divergence. In place of the labels it gets the model's clean
            probabilities. `PGD` and `FGSM` start from Gaussian noise of 0.001, unless they have a `start_noise`.
        beta: The weight of the divergence.

    >>> from lightning_utils import ImageClassifier
    >>> from lightning_utils.attacks import PGD
    >>> from lightning_utils.models import ConvNet
    >>> model = ImageClassifier(ConvNet(), num_classes=10, objective=TRADES(PGD("8/255"), beta=6))
    """

    def __init__(self, attack: Attack | Callable, *, beta: float = 6.0) -> None:
        if not callable(attack) or isinstance(attack, type):
            raise WrongTypeError(f"`attack` must be an attack such as PGD(), got {attack!r}.")
        if isinstance(attack, PGD) and attack.start_noise is None:
            attack = copy.copy(attack)
            attack.random_start, attack.start_noise = True, 0.001  # at the image itself the divergence has no slope
        self.attack, self.beta = attack, real_number("beta", beta)

    def __call__(self, model: nn.Module, images: Tensor, labels: Tensor) -> Tensor:
        with attack_mode(model), torch.no_grad():
            probabilities = _in_full_precision(model(images)).softmax(1)
        # The attack raises the cross-entropy with these probabilities, which is the divergence plus a constant.
        attacked = run_attack(self.attack, model, images, probabilities)
        clean, moved = (
            _in_full_precision(model(images)).log_softmax(1),
            _in_full_precision(model(attacked)).log_softmax(1),
        )
        divergence = functional.kl_div(moved, clean, reduction="batchmean", log_target=True)
        return functional.cross_entropy(clean, labels) + self.beta * divergence


def _in_full_precision(output: object) -> Tensor:
    """The scores in a model's output, in float32 at least."""
    scores = scores_of(output)
    return scores.to(torch.promote_types(scores.dtype, torch.float32))
