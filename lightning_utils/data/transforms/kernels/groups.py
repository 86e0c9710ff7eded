"""Give each image of a batch its own number, or its own operation."""

from collections.abc import Callable, Sequence

import numpy as np
from torch import Tensor

from lightning_utils._common.devices import to_device

Operation = Callable[[Tensor, np.ndarray], Tensor]  # from images, and a row of parameters for each
_FLOATS_IN_CACHE = 3 * 2**16


def for_each_image(values: np.ndarray, images: Tensor, dtype: type = np.float32) -> Tensor:
    """`values` in the shape `(N, 1, 1, 1)`, on the device of `images`."""
    return to_device(values.astype(dtype), images.device).view(-1, 1, 1, 1)


def parts(images: Tensor) -> list[slice]:
    """Stretches of the batch to work on in turn, so that their floats stay in a CPU's cache."""
    count = max(_FLOATS_IN_CACHE // images[0].numel(), 1) if images.is_cpu else len(images)
    return [slice(start, start + count) for start in range(0, len(images), count)]


def by_group(
    images: Tensor, groups: np.ndarray, operations: Sequence[Operation | None], parameters: np.ndarray
) -> Tensor:
    """Apply `operations[groups[i]]` to image `i`, in place, with one call for each operation."""
    for group, operation in enumerate(operations):
        if operation is not None and len(members := np.flatnonzero(groups == group)):
            if images.is_cpu:
                array = images.numpy()  # NumPy copies whole images, where `index_copy_` goes pixel by pixel
                array[members] = operation(
                    images.index_select(0, to_device(members, images.device)), parameters[members]
                )
            else:
                index = to_device(members, images.device)
                images[index] = operation(images.index_select(0, index), parameters[members])
    return images
