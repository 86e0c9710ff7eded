"""What a checkpoint, a packed file or an ONNX file says of itself."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from torch import nn

from lightning_utils._common.arguments import name_of
from lightning_utils._common.errors import UsageError
from lightning_utils.checkpoints.formats import Format
from lightning_utils.checkpoints.networks import Networks, check_variants, networks_in_model, networks_in_state
from lightning_utils.checkpoints.trained_on import Marks, TrainedOn, still_marked, to_text
from lightning_utils.scheme.notes import Scheme, scheme_of_model

KEY = "description"  # in a checkpoint, in a DataModule's state, in a packed file's notes and in an ONNX file's metadata
FORMAT = Format("The description")
_MEMORY = "_lightning_utils_data"  # an attribute of a model
_DECODING_OF_0_2 = {"exif": False, "background": "ignore", "bits": 16}  # what None stood for
_PREPARATION = Format("The description of the images")  # which 0.2 stored in the place of all this
_PLAIN_TRANSFORMS = "Compose|ConvertImageDtype|Identity|Normalize|PILToTensor|ToDtype|ToImage|ToTensor"


@dataclass(frozen=True, kw_only=True)
class Preparation:
    """What the scores mean, and how an image becomes the model's input. Its fields are stored under these names.

    Args:
        class_names: A name for each score.
        are_named: Whether those are more than the labels as text.
        is_normalized: Whether the images were normalized before they reached the model.
        statistics: The mean and std of that, if they are known.
        dims: The channels, height and width of an image before any transform. A file of 0.1 has none.
        decoding: `cache_size`, `exif`, `background` and `bits`, as `Facts` has them.
        resampling: The filter with which an image of another size is resized to cover `decoded_size`.
        normalization: The `statistics`, if it is the loader that applies them and not `test_transforms`.
        sizing: The `resize`, its `mode` and the central `crop`, if `augment` gave training another size than `dims`.
        eval_crops: The number of views.
        test_transforms: How the per-image transform prints, if there is one. Code cannot be stored.
    """

    class_names: list[str]
    are_named: bool = True
    is_normalized: bool
    statistics: list[list[float]] | None = None
    dims: list[int] | None = None
    decoding: dict[str, Any] = field(default_factory=dict)
    resampling: str = "Pillow's BILINEAR, which antialiases"
    normalization: list[list[float]] | None = None
    sizing: dict[str, Any] | None = None
    eval_crops: int = 1
    test_transforms: str | None = None

    @property
    def decoded_size(self) -> list[int]:
        """The height and width that a picture is resized to cover. Its centre of that size is kept."""
        size = self.decoding.get("cache_size") or (self.dims or [])[1:]
        return [size, size] if isinstance(size, int) else list(size)

    @property
    def served_size(self) -> list[int]:
        """The height and width that it has after `sizing`."""
        return list(self.sizing["crop"]) if self.sizing else (self.dims or [])[1:]

    @property
    def needs_code(self) -> bool:
        """Whether `test_transforms` does more than to convert and to normalize."""
        names = re.findall(r"\w+(?=\()|<", self.test_transforms or "")
        return not all(re.fullmatch(_PLAIN_TRANSFORMS, name) for name in names)

    def with_normalization_inside(self) -> "Preparation":
        """The same for a model that does itself what the loader did."""
        return replace(self, is_normalized=False, statistics=None, normalization=None)


@dataclass(frozen=True, kw_only=True)
class Description:
    """What is known of a file's weights. A part that the file lacks is empty or None.

    Args:
        networks: The class and the arguments of each of our own networks in the model.
        is_classifier: Whether the model is an ImageClassifier, which has a normalization only if the weights show one.
        subclass: The name of the classifier's class, if that has a `forward` of its own.
        scheme: For each quantized layer, the bits and the scales of its weights and of its input.
        data: How its images were prepared, and what its labels mean.
        trained_on: Which images those were.
        settings: In a checkpoint, the run's plain options by dotted names.
    """

    networks: Networks = field(default_factory=dict)
    is_classifier: bool = False
    subclass: str | None = None
    scheme: Scheme = field(default_factory=dict)
    data: Preparation | None = None
    trained_on: TrainedOn | None = None
    settings: dict[str, Any] | None = None

    @classmethod
    def of(cls, model: nn.Module) -> "Description":
        """What a model knows of itself. An ImageClassifier keeps the data of its last `fit` or file."""
        model = getattr(model, "_orig_mod", model)
        is_classifier = hasattr(type(model), "_preparation")
        data: Any = model._preparation if is_classifier else None
        owner = next(kind for kind in type(model).__mro__ if "forward" in vars(kind))
        subclass = owner.__name__ if is_classifier and not owner.__module__.startswith("lightning_utils.") else None
        return cls(
            networks=networks_in_model(model),
            is_classifier=is_classifier,
            subclass=subclass,
            data=data,
            trained_on=recall(model).trained_on,
        )

    @classmethod
    def to_store(cls, model: nn.Module) -> "Description":
        """With the scheme too, which takes a look at every quantized weight."""
        return replace(cls.of(model), scheme=scheme_of_model(model))

    def check_network(self, model: nn.Module, source: object) -> None:
        """Refuse a model that has the keys of these weights, and would compute something else with them."""
        check_variants(self.networks, model, source)
        if self.subclass and (ours := Description.of(model)).is_classifier and not ours.subclass:
            raise UsageError(
                f"{source} is of a {self.subclass}, which has a `forward` of its own. Build that class, as with "
                "`--model`, or load the file into the classifier's `net`."
            )

    def to_hand_on(self) -> "Description":
        """What a packed file holds of it."""
        return replace(self, settings=None, trained_on=self.trained_on and self.trained_on.sample())

    def stored(self) -> dict[str, Any]:
        return FORMAT.stamp(asdict(self))

    @classmethod
    def read(cls, stored: Mapping[str, Any]) -> "Description":
        """The inverse of `stored`."""
        fields = {name: value for name, value in FORMAT.read(stored).items() if name != "version"}
        parts = {
            name: fields[name] and kind(**fields[name])
            for name, kind in (("data", Preparation), ("trained_on", TrainedOn))
        }
        return cls(**{**fields, **parts})

    @classmethod
    def find(cls, content: Mapping[str, Any], state: Mapping[str, Any]) -> "Description":
        """The description in a checkpoint or in a packed file's notes, or else what those and the `state` show.

        It has none if an earlier release wrote it, or if neither our classifier nor our callback had a part in that.
        """
        if is_description(content.get(KEY)):
            return cls.read(content[KEY])
        options = content.get("hyper_parameters")
        options = options if isinstance(options, Mapping) else {}
        holders = [content, *(each for each in content.values() if isinstance(each, Mapping))]
        has_our_layers = {"normalize", "net", "val_metrics"} <= getattr(state, "_metadata", {}).keys()
        return cls(
            networks=networks_in_state(state) or _networks_in_options(options),
            is_classifier=has_our_layers or {"mean", "attack_warmup_epochs"} <= options.keys(),
            data=next(filter(None, map(_preparation_in, holders)), None),
            trained_on=next(filter(None, map(_trained_on_in, holders)), None),
        )


def is_description(value: object) -> bool:
    """Whether `value` is ours. A research script may store anything under the same key."""
    return isinstance(value, Mapping) and {"version", "networks"} <= value.keys()


def _preparation_in(state: Mapping[str, Any]) -> Preparation | None:
    """What a DataModule's state of 0.1 or 0.2, or the notes of a packed file of 0.2, say of the images."""
    trained_on, found = (
        each if isinstance(each := state.get(key), dict) else {} for key in ("trained_on", "preparation")
    )
    if "class_names" in found:
        fields = {name: value for name, value in _PREPARATION.read(found).items() if name != "version"}
        is_normalized = bool(fields["normalization"]) or "Normalize(" in (fields["test_transforms"] or "")
        fields |= {"is_normalized": is_normalized, "statistics": fields["normalization"]}
    elif "normalized" in trained_on:
        fields = {"class_names": trained_on["class_names"], "is_normalized": trained_on["normalized"], "decoding": {}}
    else:
        return None
    decoding = _DECODING_OF_0_2 | {name: value for name, value in fields["decoding"].items() if value is not None}
    names = list(map(name_of, fields["class_names"]))
    are_named = names != list(map(str, range(len(names))))
    return replace(Preparation(**fields), decoding=decoding, class_names=names, are_named=are_named)


def _trained_on_in(state: Mapping[str, Any]) -> TrainedOn | None:
    if not (isinstance(old := state.get("trained_on"), dict) and {"options", "labels", "trained"} <= old.keys()):
        return None
    rows = to_text(old["trained"].cpu().numpy(), "u1")
    return TrainedOn(options=old["options"], is_cut_as_0_2=True, labels=old["labels"], rows=rows)


def _networks_in_options(options: Mapping[str, Any]) -> Networks:
    """The command line notes the class and the arguments of the network among the hyperparameters."""
    net = options.get("net")
    if not (isinstance(net, Mapping) and str(net.get("class_path")).startswith("lightning_utils.models.")):
        return {}
    arguments = {name: x for name, x in net.get("init_args", {}).items() if "." not in str(x)}  # which names code
    return {"": {"class": net["class_path"].rpartition(".")[2], "arguments": arguments, "is_edited": False}}


def remember(
    model: nn.Module, description: Description, marks: Marks | None = None, fed: Sequence[list[float]] | None = None
) -> None:
    """Keep on the model what `description` says of the data, for as long as it has weights with these `marks`.

    If the model is the `net` of a classifier, it is `fed` images that are normalized by this mean and std.
    """
    kept = Description(data=description.data, trained_on=description.trained_on).stored()
    vars(model)[_MEMORY] = kept, marks, fed  # in plain values, since a model may be pickled


def classifiers_normalization(model: nn.Module) -> Sequence[list[float]] | None:
    """The `fed` of `remember`."""
    return vars(model)[_MEMORY][2] if recall(model).data else None


def recall(model: nn.Module) -> Description:
    """What is known of the data behind the model's present weights, from its last `fit` or from a file.

    Any weight that remains was trained on those images. The labels hold only while the last one does.
    """
    if _MEMORY not in vars(model):
        return Description()
    stored, marks, _ = vars(model)[_MEMORY]
    remain = [True] if marks is None else still_marked(model, marks)
    if not any(remain):
        return Description()
    return Description.read(stored) if remain[-1] else Description(trained_on=Description.read(stored).trained_on)
