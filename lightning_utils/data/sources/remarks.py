"""What decoding has noticed in a dataset's images."""

from dataclasses import dataclass, field
from typing import Any

from lightning_utils._common.errors import UsageError

_DIM_BITS = 14  # 16-bit images that use no more bits reach at most a quarter of full brightness


@dataclass
class Remarks:
    """It is plain data, so that it can be kept with the cache.

    Attributes:
        found: For "exif", "background" and "frames": how many images were turned, had transparency without a
            background, or had several frames; and one of them.
        peak: The highest value in the 16-bit images whose `bits` are not stated, or -1.
    """

    found: dict[str, Any] = field(default_factory=dict)
    peak: int = -1

    def add(self, kind: str, name: str, count: int = 1) -> None:
        before, example = self.found.get(kind, (0, name))
        self.found[kind] = before + count, min(name, example)

    def merge(self, other: "Remarks") -> None:
        self.peak = max(self.peak, other.peak)
        for kind, (count, name) in other.found.items():
            self.add(kind, name, count)

    def concern(self, option: str) -> bool:
        """Whether the images need that option, or would come out otherwise with it."""
        return 0 <= self.peak < 2**_DIM_BITS if option == "bits" else option in self.found

    def notices(self) -> list[str]:
        if "frames" not in self.found:
            return []
        return [f"{self._some('frames')} several frames or pages, of which only the first is used."]

    def check(self) -> None:
        """Refuse pixels that only the user can say how to read."""
        if self.concern("background"):
            raise UsageError(
                f"{self._some('background')} transparent pixels. Give the DataModule the `background` that belongs "
                'behind them, such as "white", or "ignore" to show whatever colour they hide.'
            )
        if self.concern("bits"):
            raise UsageError(
                f"The 16-bit images reach only {self.peak:,} of 65,535, so that they are nearly black at 8 bits. Give "
                f"the DataModule the number of bits that they use, such as `bits={max(self.peak.bit_length(), 1)}`."
            )

    def _some(self, kind: str) -> str:
        count, name = self.found[kind]
        return f"{name} has" if count == 1 else f"{count:,} images, such as {name}, have"
