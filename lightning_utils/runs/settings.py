"""A run's plain options, by dotted names such as "optimizer.lr"."""

import inspect
from collections import Counter
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch import callbacks as stock
from torch import Tensor, nn

from lightning_utils._common.plain import plain
from lightning_utils.binary.training.record import KEY as BINARY
from lightning_utils.checkpoints.description import Description
from lightning_utils.functional import digest

Settings = dict[str, Any]

LOW_BIT_CALLBACKS = ("Quantize", "BinarizeWeights")
_OF_THE_TRAINER = (
    *("max_epochs", "max_steps", "world_size", "precision", "accumulate_grad_batches", "limit_train_batches"),
    *("overfit_batches", "gradient_clip_val", "gradient_clip_algorithm"),
)
_THAT_CHANGE_WEIGHTS = (
    *(stock.WeightAveraging, stock.StochasticWeightAveraging, stock.ModelPruning, stock.BaseFinetuning),
    stock.GradientAccumulationScheduler,
)
_LONGEST_LIST, _DEEPEST_KEY = 16, 8


def settings_of_run(trainer: Trainer, seed: int | None) -> Settings:
    """All but the optimizers' settings, as a fit is set up. What is ours states its own, in `_settings`."""
    part: Any
    module, data, callbacks = trainer.lightning_module, trainer.datamodule, trainer.callbacks  # type: ignore[attr-defined]
    found: Settings = {"seed": seed, **{f"trainer.{name}": getattr(trainer, name) for name in _OF_THE_TRAINER}}
    for key, part in (("model", module), ("data", data)):
        if part is not None:
            options = {**part.hparams, **(part._settings() if hasattr(type(part), "_settings") else {})}
            if isinstance(options.get("optimizer"), dict):  # a config's, and the optimizer itself tells more exactly
                del options["optimizer"]
            found |= {f"{key}.class": type(part).__name__, key: options}
    for kind in _THAT_CHANGE_WEIGHTS:
        callback = next((each for each in callbacks if isinstance(each, kind)), None)
        found |= {kind.__name__: callback is not None}
    if found["GradientAccumulationScheduler"]:  # which has left its last value on a Trainer that is used again
        (scheduler,) = (each for each in callbacks if isinstance(each, stock.GradientAccumulationScheduler))
        found["trainer.accumulate_grad_batches"] = list(scheduler.scheduling.items())
    if not found["BaseFinetuning"]:  # hooks may thaw some later, so a module keeps the count of its first start
        frozen = sum(not each.requires_grad for each in module.parameters())
        found["model.frozen_parameters"] = vars(module).setdefault("_frozen_at_first", frozen)
    found |= dict.fromkeys(LOW_BIT_CALLBACKS, False)
    for callback in callbacks:
        found |= callback._settings() if hasattr(type(callback), "_settings") else {}
    return flattened(found)


def settings_of_optimizers(trainer: Trainer) -> Settings:
    """Those of the optimizers and their schedulers, before a checkpoint's state is loaded into them."""
    found: Settings = {}
    # These callbacks rewrite the groups at each start.
    are_rewritten = any(isinstance(x, stock.BaseFinetuning | stock.LearningRateFinder) for x in trainer.callbacks)  # type: ignore[attr-defined]
    for key, optimizer in _numbered("optimizer", trainer.optimizers):
        found[f"{key}.class"] = type(optimizer).__name__
        for name, group in _numbered(f"{key}.group", [] if are_rewritten else optimizer.param_groups):
            options = {option: group[option] for option in optimizer.defaults if option in group}
            found[name.removesuffix(".group")] = options | (
                {"lr": group["initial_lr"]} if "initial_lr" in group else {}
            )
    found["scheduler.classes"] = [type(config.scheduler).__name__ for config in trainer.lr_scheduler_configs]
    for key, config in _numbered("scheduler", [] if are_rewritten else trainer.lr_scheduler_configs):
        found[key] = {name: x for name, x in _arguments_of(config.scheduler).items() if name != "optimizer"}
    return flattened(found)


def stored_settings(checkpoint: Mapping[str, Any], description: Description) -> Settings:
    """The settings in a checkpoint's description or, if that has none, as many as its other entries show."""
    if description.settings is not None:
        return description.settings
    options, binary = checkpoint.get("hyper_parameters", {}), checkpoint.get(BINARY, {}).get("options", {})
    callback = "Quantize" if "activations" in binary else "BinarizeWeights"
    found: Settings = dict.fromkeys(LOW_BIT_CALLBACKS, False) | {callback: BINARY in checkpoint}
    found |= {f"{callback}.{name}": value for name, value in binary.items()}
    found |= {f"model.{name}": value for name, value in options.items() if isinstance(value, int | float)}
    for entry in checkpoint.values():
        if isinstance(entry, dict) and isinstance(entry.get("trained_on"), dict):
            options = entry["trained_on"]["options"].items()  # where None now means another thing, it is not compared
            found["data"] = {
                name: x for name, x in options if x is not None or name not in ("exif", "background", "bits")
            }
    if "seed" in checkpoint.get("restart", {}):
        found["seed"] = checkpoint["restart"]["seed"]
    group = (checkpoint.get("optimizer_states") or [{}])[0].get("param_groups", [{}])[0]
    is_constant = description.is_classifier and not checkpoint.get("lr_schedulers")
    if (rate := group.get("initial_lr", group.get("lr") if is_constant else None)) is not None:
        found["optimizer.lr"] = rate
    return flattened(found)


def layers_without_weights(net: nn.Module) -> list[str]:
    """How many of each of torch's activations, poolings and dropouts a network has. No state dict shows them."""
    leaves = [x for x in net.modules() if type(x).__module__.startswith("torch.nn.modules.") and not [*x.children()]]
    bare = [x for x in leaves if not (list(x.parameters()) or isinstance(x, nn.Identity) or "Norm" in type(x).__name__)]
    counts = Counter(type(layer).__name__ + (f"({layer.p})" if hasattr(layer, "p") else "") for layer in bare)
    return [f"{count} x {name}" for name, count in sorted(counts.items())]


def flattened(options: Mapping[str, Any]) -> Settings:
    """Nested options and objects as plain values. An object is its class's name, and the arguments that it keeps."""
    return dict(pair for key, value in options.items() for pair in _pairs(key, value))


def _pairs(key: str, value: Any) -> Iterator[tuple[str, Any]]:
    value = value.tolist() if isinstance(value, Tensor) and value.numel() < 2**20 else plain(value)
    if key.count(".") > _DEEPEST_KEY or key.rpartition(".")[2].startswith("_"):
        return
    if _is_simple(value):
        is_long = isinstance(value, list | tuple) and len(value) > _LONGEST_LIST
        yield key, f"{len(value)} values, {digest(list(value))[:8]}" if is_long else _as_lists(value)
    elif isinstance(value, dict) and not all(isinstance(name, str) for name in value):
        yield from _pairs(key, list(value.items()))
    elif isinstance(value, dict):
        yield from flattened({f"{key}.{name}": item for name, item in value.items()}).items()
    elif isinstance(value, list | tuple):
        yield key, [_name_of(item) for item in value[:_LONGEST_LIST]]
        yield from _pairs(key, {str(place): _arguments_of(item) for place, item in enumerate(value[:_LONGEST_LIST])})
    else:
        yield key, _name_of(value)
        yield from _pairs(key, _arguments_of(value))


def _is_simple(value: object) -> bool:
    if isinstance(value, list | tuple):
        return all(map(_is_simple, value))
    return value is None or isinstance(value, int | float | str)


def _as_lists(value: Any) -> Any:
    return [_as_lists(item) for item in value] if isinstance(value, list | tuple) else value


def _name_of(value: Any) -> str:
    if isinstance(value, partial):  # the command line's has the class as its first argument
        value = value.args[0] if value.args and inspect.isclass(value.args[0]) else value.func
    return value.__name__ if inspect.isclass(value) or inspect.isroutine(value) else type(value).__name__


def _arguments_of(value: Any) -> Mapping[str, Any]:
    if isinstance(value, dict | partial):
        return value if isinstance(value, dict) else value.keywords
    if hasattr(type(value), "_settings"):
        return value._settings()
    if not inspect.isfunction(make := type(value).__init__):
        return {}
    kept = {**getattr(value, "__dict__", {}), **(dict(value.named_children()) if isinstance(value, nn.Module) else {})}
    return {name: kept[name] for name in inspect.signature(make).parameters if name in kept}


def _numbered(key: str, items: list[Any]) -> Iterator[tuple[str, Any]]:
    """The first item under `key`, and the others with their number behind it."""
    return ((f"{key}{place or ''}", item) for place, item in enumerate(items))
