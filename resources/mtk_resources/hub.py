from pathlib import Path

import dagster as dg
from pydantic import Field


class Hub(dg.ConfigurableResource):
    """The Hugging Face hub. Its client reads HF_TOKEN and HF_ENDPOINT at use, so no secret is stored with a run."""

    cache_dir: str | None = Field(default=None, description="Where downloads are kept, if not the hub's cache.")
    offline: bool = Field(default=False, description="Use only what is already downloaded.")

    def download(self, repo: str, revision: str | None, patterns: list[str]) -> Path:
        """Fetch the files that match. Returns their folder, which is named for the commit."""
        from huggingface_hub import snapshot_download

        try:
            folder = snapshot_download(
                repo,
                revision=revision,
                allow_patterns=patterns,
                cache_dir=self.cache_dir,
                local_files_only=self.offline,
            )
        except Exception as error:  # the client's errors, and those of its HTTP library, share no narrower class
            raise OSError(str(error)) from None
        return Path(folder)

    def read_range(self, repo: str, name: str, start: int, stop: int) -> bytes:
        """Fetch part of one file."""
        from huggingface_hub import get_session, hf_hub_url

        if self.offline:
            raise OSError("hub.offline is set")
        try:
            headers = {"Range": f"bytes={start}-{stop - 1}"}
            response = get_session().get(hf_hub_url(repo, name), headers=headers, follow_redirects=True, timeout=30)
            response.raise_for_status()
        except Exception as error:
            raise OSError(str(error)) from None
        return response.content if response.status_code == 206 else response.content[start:stop]
