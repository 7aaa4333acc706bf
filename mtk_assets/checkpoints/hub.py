"""The Hugging Face hub."""

from pathlib import Path

from pydantic import Field

from mtk_assets.core.settings import Folder, Section


class HubClient(Section):
    """The [hub] section of mtk.toml, and the requests that it governs.

    Each raises OSError when the hub cannot serve it, and ConnectionError if that may pass. HF_TOKEN and HF_ENDPOINT
    are read at use, so no secret is stored with a run.
    """

    cache_dir: Folder | None = Field(default=None, description="Where downloads are kept, if not the hub's cache.")
    offline: bool = Field(default=False, description="Use only what is already downloaded.")

    def with_offline(self, offline: bool) -> "HubClient":
        return self.model_copy(update={"offline": offline})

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
        except Exception as error:
            raise self._as_os_error(error) from None
        return Path(folder)

    def commit(self, repo: str, revision: str | None) -> str:
        """The commit that a branch or tag is at. Offline, the hub is not asked, and it is the name itself."""
        from huggingface_hub import model_info

        try:
            return str(revision if self._is_offline() else model_info(repo, revision=revision, timeout=10).sha)
        except Exception as error:
            raise self._as_os_error(error) from None

    def read_range(self, repo: str, name: str, start: int, stop: int) -> bytes:
        """Fetch part of one file."""
        from huggingface_hub import get_session, hf_hub_url
        from huggingface_hub.utils import build_hf_headers

        if self._is_offline():
            raise OSError("the hub is set to offline")
        try:
            headers = build_hf_headers(headers={"Range": f"bytes={start}-{stop - 1}", "Accept-Encoding": "identity"})
            response = get_session().get(hf_hub_url(repo, name), headers=headers, follow_redirects=True, timeout=30)
            response.raise_for_status()
        except Exception as error:
            raise self._as_os_error(error) from None
        return response.content if response.status_code == 206 else response.content[start:stop]

    def _is_offline(self) -> bool:
        from huggingface_hub import constants

        return self.offline or constants.HF_HUB_OFFLINE

    def _as_os_error(self, error: Exception) -> OSError:
        """A refusal is final, and an outage is a ConnectionError.

        The client's own text is left out. It can quote a signed URL or a token, and advises arguments that mtk lacks.
        """
        if self._is_offline():
            return OSError("hub.offline or HF_HUB_OFFLINE is set, and `mtk fetch` has not put it in the cache")
        causes: list[BaseException] = [error]
        while (cause := causes[-1].__cause__ or causes[-1].__context__) and cause not in causes:
            causes.append(cause)
        for cause in causes:
            if (status := getattr(getattr(cause, "response", None), "status_code", 0)) >= 400:
                advice = "; a gated or private repo needs HF_TOKEN" if status in (401, 403) else ""
                kind = ConnectionError if status in (408, 429) or status >= 500 else OSError
                return kind(f"{type(cause).__name__}, HTTP {status}{advice}")
        reasons = [reason for cause in causes if (reason := getattr(cause, "strerror", None))]
        final = isinstance(error, ValueError | PermissionError)  # a malformed name, or a cache that is not ours
        return (OSError if final else ConnectionError)(reasons[-1] if reasons else type(causes[-1]).__name__)
