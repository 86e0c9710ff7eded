"""Write results into a run's folder, beside the earlier ones."""

import csv
import os
from collections.abc import Iterable, Sequence

from lightning_utils._common.files import filesystem_of, open_file

_STARTS_A_FORMULA = ("=", "+", "-", "@", "\t", "\r")


def numbered_paths(folder: str, stem: str, suffix: str = "") -> list[str]:
    """The files among stem, stem.1, stem.2, ... that exist, and then the first that does not."""
    filesystem, paths = filesystem_of(folder)[0], [os.path.join(folder, stem + suffix)]
    while filesystem.exists(paths[-1]):
        paths.append(os.path.join(folder, f"{stem}.{len(paths)}{suffix}"))
    return paths


def write_table(path: str, rows: Iterable[Sequence[object]]) -> None:
    """Write a CSV file. Text that a spreadsheet would run as a formula gets an apostrophe in front."""
    with open_file(path, "w", newline="", encoding="utf-8", errors="backslashreplace") as file:
        csv.writer(file).writerows([x if type(x) is int else _cell(x) for x in row] for row in rows)


def _cell(value: object) -> object:
    if isinstance(value, float):
        return f"{value:.6f}"
    return f"'{value}" if isinstance(value, str) and value.startswith(_STARTS_A_FORMULA) else value
