import os
import uuid
from pathlib import Path

import pytest

from mtk_assets import digests
from mtk_assets.digests import DigestMemo
from mtk_assets.store import Store


@pytest.mark.parametrize("root", ["odd [1] a::b?", "memory://{}"])
def test_a_file_is_created_once_and_removed_by_its_exact_name(root):
    store = Store(root.format(uuid.uuid4().hex))
    store.create("f/take[1]", b"first")
    store.write("f/take1", b"other")

    with pytest.raises(FileExistsError):
        store.create("f/take[1]", b"second")
    assert store.read("f/take[1]") == b"first"

    store.remove("f/take[1]")
    assert store.names("f") == ["take1"]


def test_a_digest_is_remembered_until_the_file_changes_even_with_its_mtime_restored(monkeypatch):
    monkeypatch.setattr(digests, "SETTLED_NS", 0)
    path = Path("file")
    path.write_text("one")
    memo = DigestMemo(Store("."), "memo.json")
    first, status = memo.digest(path), path.stat()
    memo.save()

    with monkeypatch.context() as patch:
        patch.setattr(digests.hashlib, "file_digest", None)
        assert DigestMemo(Store("."), "memo.json").digest(path) == first

    while path.stat().st_ctime_ns == status.st_ctime_ns:
        path.write_text("two")
        os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert DigestMemo(Store("."), "memo.json").digest(path) != first
