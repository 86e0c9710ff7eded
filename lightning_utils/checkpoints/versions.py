"""The check that every stored format starts with."""


def check_version(what: object, found: object, supported: object) -> None:
    """Refuse a format that this release would misread."""
    if found != supported:
        raise ValueError(
            f"{what} has format version {found}, and this release reads version {supported}. Upgrade lightning_utils."
        )
