"""Verified downloads, from one mirror after another."""

from collections.abc import Sequence
from pathlib import Path

TIMEOUT = 30.0  # seconds of silence after which a mirror is given up


def download(name: str, sha256: str, mirrors: Sequence[str], folder: Path, lock: Path) -> None:
    """Put the file `name` into `folder`, unless it is there. A failure leaves nothing under that name."""
    import pooch
    from filelock import FileLock

    failures = []
    with FileLock(lock):
        # pooch would replace a file whose checksum differs, and that file is the user's.
        if (folder / name).exists():
            return
        for mirror in mirrors:
            try:
                downloader = pooch.HTTPDownloader(progressbar=True, timeout=TIMEOUT)
                pooch.retrieve(mirror + name, f"sha256:{sha256}", name, folder, downloader=downloader)
                return
            except ValueError:
                failures.append(f"  {mirror}{name}: what arrived has another checksum")
            except OSError as error:
                failures.append(f"  {mirror}{name}: {error}")
    tried = "\n".join(failures)
    raise ConnectionError(
        f"Could not download {name}:\n{tried}\n"
        f"Fetch it by hand (its SHA-256 is {sha256}) and save it as {folder / name}."
    )
