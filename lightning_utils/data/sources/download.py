"""Verified downloads, from one mirror after another."""

import hashlib
from collections.abc import Sequence
from pathlib import Path

from lightning_utils.checkpoints.atomic import atomic_write
from lightning_utils.data.sources.claims import lock

TIMEOUT = 30.0  # seconds of silence after which a mirror is given up


def download(name: str, sha256: str, mirrors: Sequence[str], folder: Path, lock_path: Path) -> None:
    """Put the file `name` into `folder`, unless it is there. A failure leaves nothing under that name."""
    import pooch

    failures = []
    with lock(lock_path):
        if (folder / name).exists():  # whatever its checksum, that file is the user's
            return
        for mirror in mirrors:
            try:
                with atomic_write(folder / name) as file:  # pooch's own file would be for its owner alone
                    pooch.HTTPDownloader(progressbar=True, timeout=TIMEOUT)(mirror + name, file, None)
                    file.seek(0)
                    if hashlib.file_digest(file, "sha256").hexdigest() != sha256.lower():  # type: ignore[call-overload,arg-type]
                        raise ConnectionError("what arrived has another checksum")
                return
            except OSError as error:
                failures.append(f"  {mirror}{name}: {error}")
    tried = "\n".join(failures)
    raise ConnectionError(
        f"Could not download {name}:\n{tried}\n"
        f"Fetch it by hand (its SHA-256 is {sha256}) and save it as {folder / name}."
    )
