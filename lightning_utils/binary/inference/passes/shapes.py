"""Recognize the operations that change a map's shape. Where one depends on sizes, a check keeps it true."""

from collections.abc import Callable
from typing import Any

import torch
from torch import fx

from lightning_utils.binary.inference.network import mapped
from lightning_utils.binary.inference.ops import AdaptivePool, Concat, Flatten, Op, Pool, Shape, pair
from lightning_utils.binary.inference.passes.editing import arguments, insert_check, insert_shape, insert_size, is_a_map
from lightning_utils.binary.inference.tracing import name_of

Found = tuple[list[Op], list[Any]] | None  # the operations in a row, and the inputs of the first


def _frozen(node: fx.Node, options: Any) -> Any:
    """The options with their sizes as on the example, or None if a tensor's values decide one."""
    sizes: list[fx.Node] = []
    mapped(lambda x: sizes.append(x) if isinstance(x, fx.Node) else None, options)
    if any(size.meta.get("size") is None for size in sizes):
        return None
    for size in sizes:
        insert_check(node, size, size.meta["size"])
    return mapped(lambda x: x.meta["size"] if isinstance(x, fx.Node) else x, options)


def _sides(shape: Shape) -> Shape:
    return tuple(shape[2:])


def _pool(node: fx.Node) -> Found:
    last = {"dilation": 1, "ceil_mode": False}
    if not (is_max := name_of(node) == "max_pool2d"):
        last = {"ceil_mode": False, "count_include_pad": True, "divisor_override": None}  # type: ignore[dict-item]
    x, size, stride, padding, *others = arguments(node, "input", "kernel_size", "stride", padding=0, **last)
    if not is_a_map(x) or len(x.meta["shape"]) != 4 or (frozen := _frozen(node, (padding, others))) is None:
        return None
    (padding, _), options = frozen, dict(zip(last, frozen[1], strict=True))
    if pair(options.get("dilation", 1)) != (1, 1) or options.get("divisor_override"):
        return None
    on_the_example = mapped(lambda each: each.meta.get("size") if isinstance(each, fx.Node) else each, size)
    if on_the_example != size and pair(on_the_example or 0) == x.meta["shape"][2:] and pair(padding) == (0, 0):
        insert_check(node, insert_size(node, pair, size), insert_size(node, _sides, insert_shape(node, x)))
        return [AdaptivePool(is_max)], [x]
    if (window := _frozen(node, (size, stride or size))) is None:
        return None
    modes = bool(options["ceil_mode"]), bool(options.get("count_include_pad", True))
    return [Pool(is_max, pair(window[0]), pair(window[1]), pair(padding), *modes)], [x]


def _adaptive_pool(node: fx.Node) -> Found:
    x, size = arguments(node, "input", "output_size")
    if node.all_input_nodes != [x] or len(node.meta["shape"]) != 4 or None in pair(size):
        return None
    return [AdaptivePool("max" in name_of(node), pair(size))], [x]


def _over_the_map(node: fx.Node) -> Found:
    x, dims, keeps = arguments(node, "input", "dim", keepdim=False)
    if node.all_input_nodes != [x] or not isinstance(dims, tuple | list) or len(x.meta["shape"]) != 4:
        return None
    if sorted(dim % 4 for dim in dims) != [2, 3]:
        return None
    pool = AdaptivePool(name_of(node) == "amax")
    return ([pool] if keeps else [pool, Flatten()]), [x]


def _index(node: fx.Node) -> Found:
    x, index = arguments(node, "input", "index")
    if (
        node.all_input_nodes != [x]
        or not isinstance(index, tuple)
        or not all(isinstance(each, slice | None) or each is ... for each in index)
    ):
        return None
    if index[:-2] not in ((...,), (slice(None),) * 2) or not is_a_map(x):
        return None
    rows, columns = index[-2:]
    if len(x.meta["shape"]) == 2:
        return ([Flatten(as_map=True)], [x]) if rows is columns is None else None
    if not all(isinstance(each, slice) and not each.start and each.stop is None for each in (rows, columns)):
        return None
    return [Pool(stride=(rows.step or 1, columns.step or 1))], [x]


def _reshape(node: fx.Node) -> Found:
    x, *others = node.all_input_nodes
    if node.args[:1] != (x,) or not is_a_map(x) or any("size" not in each.meta for each in others):
        return None
    flatten, function, kwargs = Flatten(as_map=len(node.meta["shape"]) == 4), node.target, node.kwargs
    has_computed_options = any(isinstance(each, fx.Node) for each in kwargs.values())
    if flatten.output_shape(x.meta["shape"]) != node.meta["shape"] or has_computed_options:
        return None

    def result(shape: Shape, *args: Any) -> Shape | None:
        try:
            return tuple(function(torch.empty(shape, device="meta"), *args, **kwargs).shape)  # type: ignore[operator]
        except RuntimeError:
            return None

    shape = insert_shape(node, x)
    insert_check(node, insert_size(node, result, shape, *node.args[1:]), insert_size(node, flatten.output_shape, shape))
    return [flatten], [x]


def _pad_channels(node: fx.Node) -> Found:
    x, sides, mode, value = arguments(node, "input", "pad", mode="constant", value=None)
    spatial = 2 * (len(node.meta["shape"]) - 2)
    if mode != "constant" or value or isinstance(sides, fx.Node) or len(sides) != spatial + 2 or any(sides[:spatial]):
        return None
    channels = _frozen(node, tuple(sides[spatial:]))
    return None if channels is None or min(channels) < 0 else ([Concat(*channels)], [x])


def _concat(node: fx.Node) -> Found:
    maps, dim = arguments(node, "tensors", dim=0)
    is_plain = isinstance(maps, tuple | list) and isinstance(dim, int) and dim % len(node.meta["shape"]) == 1
    return ([Concat()], list(maps)) if is_plain else None


BY_NAME: dict[str, Callable[[fx.Node], Found]] = {
    **dict.fromkeys(("max_pool2d", "avg_pool2d"), _pool),
    **dict.fromkeys(("adaptive_max_pool2d", "adaptive_avg_pool2d"), _adaptive_pool),
    **dict.fromkeys(("mean", "amax"), _over_the_map),
    **dict.fromkeys(("flatten", "reshape", "squeeze"), _reshape),
    **dict.fromkeys(("cat", "concat"), _concat),
    "getitem": _index,
    "pad": _pad_channels,
}
