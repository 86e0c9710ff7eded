"""What our own networks say of themselves, so that a file can build one and no other variant takes its weights."""

import re
from collections import OrderedDict
from collections.abc import Mapping
from typing import Any, ClassVar

from torch import nn

from lightning_utils._common.errors import UsageError
from lightning_utils._common.plain import plain
from lightning_utils.scheme.inputs import NAME

Networks = dict[str, dict[str, Any]]  # what each network says, by its name in the model without wrappers
_KEY = "network"  # among the notes that torch keeps on a state dict for each module
_WRAPPERS = re.compile(r"^((module|net)\.)+")


class OwnNetwork(nn.Module):
    """The base of our networks. Each ends its `__init__` with `_note_arguments`."""

    variants: ClassVar[tuple[str, ...]] = ()  # the arguments that change what it computes, and no key or shape
    _noted: tuple[str, dict[str, Any], list[str]] | None = None  # which a pickle of 0.1 or 0.2 lacks

    def _note_arguments(self, kind: type, **arguments: Any) -> None:
        arguments = {name: plain(value) for name, value in arguments.items() if not callable(value)}
        self._noted = kind.__name__, arguments, [kind.__name__, *_outline(self)[1:]]
        self.register_state_dict_post_hook(_add_note)
        self.register_load_state_dict_pre_hook(_check_note)


def _outline(net: nn.Module) -> list[str]:
    """The layers, without the changes that Lightning, a loaded normalization or quantized inputs make to them."""
    layers = [layer for name, layer in net.named_modules() if name != "normalize" and NAME not in name.split(".")]
    names = [type(layer).__name__.removeprefix("FSDP") for layer in layers]
    return ["norm" if "BatchNorm" in name else name + x.extra_repr() for name, x in zip(names, layers, strict=True)]


def _note_of(net: OwnNetwork) -> dict[str, Any]:
    assert net._noted is not None
    kind, arguments, outline = net._noted
    return {"class": kind, "arguments": dict(arguments), "is_edited": _outline(net) != outline}


class _UnsavedNote(dict):
    """Becomes a plain one in a file. Whoever copies weights from one live network to another knows both."""

    def __reduce__(self) -> tuple:
        return OrderedDict, (), None, None, iter(self.items())


def _add_note(net: OwnNetwork, state: Any, prefix: str, notes: dict[str, Any]) -> None:
    notes[_KEY] = _UnsavedNote(_note_of(net))


def _check_note(net: OwnNetwork, state: Any, prefix: str, notes: dict[str, Any], *_: Any) -> None:
    if _KEY in notes and not isinstance(notes[_KEY], _UnsavedNote):
        check_variants({"": notes[_KEY]}, net, "The file")


def without_wrappers(name: str) -> str:
    """A key or a module's name, without what DataParallel, `torch.compile` and our classifier put in front."""
    return _WRAPPERS.sub("", f"{name}.".replace("_orig_mod.", "")).removesuffix(".")


def _own_networks(model: nn.Module) -> dict[str, OwnNetwork]:
    found = model.named_modules()
    return {without_wrappers(name): net for name, net in found if isinstance(net, OwnNetwork) and net._noted}


def networks_in_model(model: nn.Module) -> Networks:
    """What those of our networks say that `model` is or holds."""
    return {name: _note_of(net) for name, net in _own_networks(model).items()}


def networks_in_state(state: Mapping[str, Any]) -> Networks:
    """The same from a state dict, unless it has been rebuilt without torch's notes."""
    notes = getattr(state, "_metadata", {})
    return {without_wrappers(name): dict(each[_KEY]) for name, each in notes.items() if _KEY in each}


def check_variants(stored: Networks, model: nn.Module, source: object) -> None:
    """Refuse weights that fit a network of `model` by their keys, and are for another variant of it."""
    for name, net in _own_networks(model).items():
        ours, theirs = _note_of(net), stored.get(name, {})
        if theirs.get("class") != ours["class"]:
            continue
        for option in net.variants:
            if (value := theirs["arguments"].get(option)) not in (None, ours["arguments"][option]):
                raise UsageError(
                    f"{source} is of a {ours['class']} with `{option}={value!r}`, and this one has "
                    f"{ours['arguments'][option]!r}, so it would compute something else. Build it with that `{option}`."
                )
