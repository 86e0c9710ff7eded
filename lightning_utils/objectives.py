"""What `ImageClassifier` minimizes in place of the cross-entropy: any callable `(model, images, labels) -> loss`."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from os import PathLike
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from lightning_utils._common.arguments import real_number
from lightning_utils._common.errors import UsageError, WrongTypeError
from lightning_utils._common.scores import as_logits, scores_of
from lightning_utils.attacks.base import Attack, attack_mode, run_attack
from lightning_utils.attacks.gradient import PGD
from lightning_utils.binary.weights_file import WeightsFile
from lightning_utils.checkpoints.description import Description, Preparation
from lightning_utils.functional import digest
from lightning_utils.models.normalize import NormalizeByChannelMeanStd, normalizes, refuse_to_normalize_twice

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
        teacher: A trained network or classifier. It gets the student's images with its own normalization, and runs in
            eval mode on their device.
        weights: A checkpoint, a state dict or a packed file for the teacher. If it says how its images were
            normalized, the teacher gets them so.
        temperature: Both networks' scores are divided by it.
        label_weight: The share of the loss that follows the labels, from 0 to 1.
        mean: With `std`, the normalization of a teacher that is a network alone. For none, pass 0 and 1.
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
            self._ready = self._prepared(model, images)
        if self._place != (images.device, images.dtype):
            self._place = images.device, images.dtype
            self._ready.to(*self._place)
        return self._ready.eval()

    def _settings(self) -> dict[str, Any]:
        """The teacher counts by the weights in its file, which may be moved."""
        weights = self.weights and digest(dict(WeightsFile.read(self.weights).state))[:8]
        given = self._normalize and (self._normalize.mean.tolist(), self._normalize.std.tolist())
        return {
            "temperature": self.temperature,
            "label_weight": self.label_weight,
            "weights": weights,
            "mean_std": given,
        }

    def _prepared(self, model: nn.Module, images: Tensor) -> nn.Module:
        """The teacher, behind what turns the student's images into those that it was trained on."""
        teacher, served = self.teacher, getattr(model, "_served", None)
        if not set(teacher.parameters()).isdisjoint(model.parameters()):
            raise UsageError("The teacher shares weights with the student. Give it a `copy.deepcopy` of the network.")
        description, statistics = Description.of(teacher), None
        if self.weights is not None:
            file = WeightsFile.read(self.weights).to_score()
            file.load_without_normalization(teacher)
            description, statistics = file.description, None if normalizes(teacher) else file.normalization
        _check_same_data(description.data, Description.of(model).data)
        if statistics is None and description.data is not None:
            statistics = description.data.statistics  # type: ignore[assignment]
        if self._normalize is not None and (statistics is not None or normalizes(teacher)):
            holder = "The teacher" if statistics is None or self.weights is None else self.weights
            raise UsageError(f"{holder} holds the teacher's normalization, so `mean` and `std` would normalize twice.")
        first = self._normalize if statistics is None else _normalization(statistics, images)
        was_normalized = description.data is not None and description.data.is_normalized
        is_known = first is not None or normalizes(teacher) or (description.is_classifier and not was_normalized)
        if not is_known and (was_normalized or normalizes(model) or (served and served.statistics)):
            raise UsageError(
                "Nothing says how the teacher's images were normalized. Give Distillation the `mean` and `std` that it "
                "was trained with, or `mean=[0, 0, 0], std=[1, 1, 1]` for none."
            )
        layers = [teacher] if first is None else [first, teacher]
        if served and served.statistics:  # the way back to pixels is a normalization too
            mean, std = (torch.tensor(each).flatten() for each in served.statistics)
            layers.insert(0, _normalization((-mean / std, 1 / std), images))
        elif own := [x for x in nn.Sequential(*layers).modules() if isinstance(x, NormalizeByChannelMeanStd)]:
            refuse_to_normalize_twice(images, own[0], "The teacher's `mean` and `std`")
        return nn.Sequential(*layers)


def _normalization(statistics: Sequence[Any], images: Tensor) -> NormalizeByChannelMeanStd:
    """One value may stand for all channels."""
    return NormalizeByChannelMeanStd(*(torch.as_tensor(each).expand(images.shape[1]) for each in statistics))


def _check_same_data(teachers: Preparation | None, students: Preparation | None) -> None:
    if teachers is None or students is None:
        return
    remedy = "Give the student the teacher's data or, if this is meant, pass the teacher's `net` with `mean` and `std`."
    if teachers.class_names != students.class_names:
        shown = (", ".join(each.class_names[:10]) for each in (teachers, students))
        raise UsageError("The teacher's classes are [{}], and the student's [{}]. {}".format(*shown, remedy))
    if teachers.dims not in (None, students.dims):
        raise UsageError(f"The teacher's images were {teachers.dims}, and the student's are {students.dims}. {remedy}")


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
        attacked = run_attack(self.attack, model, images, probabilities, getattr(model, "_served", None))
        clean = _in_full_precision(model(images)).log_softmax(1)
        moved = _in_full_precision(model(attacked)).log_softmax(1)
        divergence = functional.kl_div(moved, clean, reduction="batchmean", log_target=True)
        return functional.cross_entropy(clean, labels) + self.beta * divergence


def _in_full_precision(output: object) -> Tensor:
    """The scores in a model's output, in float32 at least."""
    scores = scores_of(output)
    return scores.to(torch.promote_types(scores.dtype, torch.float32))
