"""The Hugging Face hub."""

import logging
import re
from collections.abc import Callable
from contextlib import suppress
from functools import partial, partialmethod
from pathlib import Path

from pydantic import Field

from mtk_assets.core.settings import Folder, Section
from mtk_assets.core.store import Store
from mtk_assets.errors import InputError

log = logging.getLogger(__name__)

TIMEOUT_SECONDS = 10
Check = Callable[[Path], None]


class HubClient(Section):
    """The [hub] section of mtk.toml, and the requests that it governs.

    A request that fails raises OSError, or ConnectionError if trying again may help. HF_TOKEN and HF_ENDPOINT are
    read when they are needed, so no secret is stored with a run.
    """

    cache_dir: Folder | None = Field(default=None, description="Where downloads are kept, if not the hub's cache.")
    offline: bool = Field(default=False, description="Use only what is already downloaded.")

    def with_offline(self, offline: bool) -> "HubClient":
        return self.model_copy(update={"offline": offline})

    def download(self, repo: str, revision: str | None, patterns: list[str], check: Check | None = None) -> Path:
        """Fetch the files that match, or else take those in the cache. Returns their folder, named for the commit.

        `check` is given that folder once config.json alone is fetched, and may raise InputError.
        """
        from huggingface_hub import snapshot_download
        from huggingface_hub.errors import RevisionNotFoundError

        failure = None
        if not self._is_offline():
            try:
                return self._update(repo, revision or "main", patterns, check)
            except InputError:
                raise
            except RevisionNotFoundError as error:
                raise self._as_os_error(error, repo) from None
            except Exception as error:
                failure = self._as_os_error(error, repo)
        try:
            folder = Path(
                snapshot_download(
                    repo, revision=revision, allow_patterns=patterns, cache_dir=self.cache_dir, local_files_only=True
                )
            )
        except Exception as error:
            raise failure or self._as_os_error(error, repo) from None
        if failure:
            log.warning("The hub did not serve %s (%s), so its cached commit %s is used.", repo, failure, folder.name)
        return folder

    def commit(self, repo: str, revision: str | None) -> str:
        """The commit that a branch or tag is at. Offline, the hub is not asked, and it is the name itself."""
        try:
            return str(revision) if self._is_offline() else _commit_at(repo, revision)
        except Exception as error:
            raise self._as_os_error(error, repo) from None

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
            raise self._as_os_error(error, repo) from None
        return response.content if response.status_code == 206 else response.content[start:stop]

    def _update(self, repo: str, revision: str, patterns: list[str], check: Check | None) -> Path:
        """Download by commit. Given a branch, the client has no timeout, and moves the cache's ref too early."""
        from huggingface_hub import get_session, snapshot_download
        from huggingface_hub.utils import tqdm

        class LateBar(tqdm):
            """A checkpoint that is in the cache shows no bar."""

            __init__ = partialmethod(tqdm.__init__, delay=1)

        commit = revision if re.fullmatch("[0-9a-f]{40}", revision) else _commit_at(repo, revision)
        session = get_session()
        before, session.timeout = session.timeout, TIMEOUT_SECONDS  # listing the files has no timeout of its own
        fetch = partial(snapshot_download, repo, revision=commit, cache_dir=self.cache_dir, tqdm_class=LateBar)
        try:
            if check:
                check(Path(fetch(allow_patterns=["config.json"])))
            folder = Path(fetch(allow_patterns=patterns))
        finally:
            session.timeout = before
        if commit != revision and all(any(folder.glob(pattern)) for pattern in patterns):
            with suppress(OSError):  # a shared cache may be read-only
                Store(folder.parents[1]).write(f"refs/{revision}", commit.encode())
        return folder

    def _is_offline(self) -> bool:
        from huggingface_hub import constants

        return self.offline or constants.HF_HUB_OFFLINE

    def _as_os_error(self, error: Exception, repo: str) -> OSError:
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
                if status == 403:
                    advice += f", whose account has accepted the licence at https://huggingface.co/{repo}"
                kind = ConnectionError if status in (408, 429) or status >= 500 else OSError
                return kind(f"{type(cause).__name__}, HTTP {status}{advice}")
        reasons = [reason for cause in causes if (reason := getattr(cause, "strerror", None))]
        final = isinstance(error, ValueError | PermissionError)  # a malformed name, or a cache that is not ours
        return (OSError if final else ConnectionError)(reasons[-1] if reasons else type(causes[-1]).__name__)


def _commit_at(repo: str, revision: str | None) -> str:
    from huggingface_hub import HfApi

    return str(HfApi().model_info(repo, revision=revision, timeout=TIMEOUT_SECONDS).sha)
