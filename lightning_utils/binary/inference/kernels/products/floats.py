"""Products of floats, for real layers and for depthwise ones. Each sum runs in one order at any width of vector."""

from functools import cached_property

import numpy as np

from lightning_utils.binary.inference.kernels.code import F32, Code, Value, filled, vector
from lightning_utils.binary.inference.kernels.products.base import Product


class Real(Product):
    """Multiplies and then adds. Fusing the two would round otherwise than a CPU that cannot."""

    sum_type = F32

    def baselines(self, by_tap: np.ndarray, is_padded: np.ndarray) -> np.ndarray:
        return np.zeros((len(is_padded), len(by_tap)), int)

    def encoded(self, words: np.ndarray) -> np.ndarray:
        return words.astype(np.float32)

    def converted(self, code: Code, values: Value) -> Value:
        if self.layer.top is None:
            return values
        kind = vector(F32, values.type.count)
        return code.fsub(code.uitofp(values, kind), filled(kind, self.layer.zero_point))

    def word(self, code: Code, address: Value) -> Value:
        return code.spread(code.read(F32, address), self.lanes)

    def term(self, code: Code, partial: Value | None, word: Value, weights: Value) -> Value:
        return code.fadd(partial, code.fmul(word, code.bitcast(weights, word.type)))


class Depthwise(Real):
    """Each lane has its own channel. Floats hold these short sums of integers exactly."""

    @property
    def word_channels(self) -> int:  # type: ignore[override]
        return self.lanes

    @property
    def word_size(self) -> int:  # type: ignore[override]
        return self.target.width

    @cached_property
    def vectors(self) -> int:
        return 1

    def encoded(self, words: np.ndarray) -> np.ndarray:
        return words.diagonal(axis1=1, axis2=2).astype(np.float32)

    def word(self, code: Code, address: Value) -> Value:
        return code.read(vector(F32, self.lanes), address)
