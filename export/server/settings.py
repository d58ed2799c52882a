"""How a package is served, as a file beside it in the repository."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Self

from opsreg.errors import PackageError
from opsreg.ops.expect import at_least

FORMAT = 1
PACKAGE, SETTINGS = "model.pt2", "opsreg.json"


@dataclass(frozen=True, kw_only=True)
class Settings:
    max_batch: int = 64
    """The most requests that run as one."""
    max_request_bytes: int = 4 << 20
    deltas: str | None = None
    """A folder."""
    buckets: dict[str, list[int]] | None = None
    gpu_budget: float | None = None

    def __post_init__(self) -> None:
        at_least("max_batch", self.max_batch, 1)
        at_least("max_request_bytes", self.max_request_bytes, 1)

    def write(self, folder: Path) -> None:
        (folder / SETTINGS).write_text(json.dumps({"format": FORMAT} | asdict(self), indent=1))

    @classmethod
    def read(cls, folder: Path) -> Self:
        path = folder / SETTINGS
        try:
            fields = json.loads(path.read_bytes())
            if (version := fields.pop("format")) > FORMAT:
                raise PackageError(
                    f"{path} has format {version}, but this opsreg reads up to {FORMAT}; upgrade"
                )
            return cls(**fields)
        except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
            raise PackageError(f"{path} cannot be read: {error}") from error
