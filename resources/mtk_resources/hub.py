from functools import partial
from pathlib import Path
from typing import Any

import dagster as dg
from pydantic import Field

from mtk_assets.checkpoints.hub import HubClient


class Hub(dg.ConfigurableResource):
    """The Hugging Face hub."""

    cache_dir: str | None = Field(default=None, description="Where downloads are kept, if not the hub's cache.")
    offline: bool = Field(default=False, description="Use only what is already downloaded.")

    def client(self) -> HubClient:
        return HubClient(**self.model_dump())

    def download(self, repo: str, revision: str | None, patterns: list[str]) -> Path:
        return self.client().download(repo, revision, patterns)

    def commit(self, repo: str, revision: str | None) -> str:
        return self.client().commit(repo, revision)

    def read_range(self, repo: str, name: str, start: int, stop: int) -> bytes:
        return self.client().read_range(repo, name, start, stop)

    def __reduce__(self) -> tuple[Any, ...]:
        """What Dagster keeps in a resource cannot be unpickled."""
        return partial(type(self), **self.model_dump()), ()
