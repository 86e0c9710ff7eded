"""What every stored format has: a name, a version, and a migration from each older version."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from lightning_utils._common.errors import UsageError

Migration = Callable[[dict[str, Any]], dict[str, Any]]


@dataclass(frozen=True)
class Format:
    """A kind of stored dict. To change it, append a migration, which raises the version.

    Args:
        name: What messages call it.
        migrations: The first turns the content of version 1 into that of version 2, and so on.

    >>> settings = Format("The settings", [lambda old: {"rates": [old["rate"]]}])
    >>> settings.read({"version": 1, "rate": 0.1})
    {'rates': [0.1], 'version': 2}
    """

    name: str
    migrations: Sequence[Migration] = ()

    @property
    def version(self) -> int:
        """The version that this release writes."""
        return len(self.migrations) + 1

    def stamp(self, content: Mapping[str, Any]) -> dict[str, Any]:
        """`content` with the version, ready to be stored."""
        return {**content, "version": self.version}

    def read(self, stored: Mapping[str, Any], name: object = None) -> dict[str, Any]:
        """Bring `stored` to the present version. `name` tells it from others of its kind in a message."""
        found, name = stored.get("version"), name or self.name
        if not str(found).isdecimal() or int(str(found)) < 1:  # text, too: safetensors' metadata holds nothing else
            raise UsageError(f"{name} is damaged: its format version is {found!r}. Copy the file again.")
        if (version := int(str(found))) > self.version:
            raise UsageError(
                f"{name} has format version {version}, and this release reads up to version {self.version}. "
                "Upgrade lightning_utils."
            )
        content = dict(stored)
        for migrate in self.migrations[version - 1 :]:
            content = migrate(content)
        return self.stamp(content)
