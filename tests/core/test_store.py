import errno
import hashlib
import os
import uuid
from pathlib import Path

import pytest

from mtk_assets.core import digests
from mtk_assets.core.digests import DigestMemo
from mtk_assets.core.files import file_at
from mtk_assets.core.store import Store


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


def test_a_request_that_arrives_twice_still_wins():
    for _ in range(2):
        Store(".").create("manifest", b"mine")

    assert os.listdir() == ["manifest"]


def digest(name):
    file = file_at(os.path.abspath(name))
    return DigestMemo(Store("."), "memo").digests([file])[file]


def test_a_digest_is_remembered_until_the_file_changes_even_with_its_mtime_restored(monkeypatch):
    monkeypatch.setattr(digests, "SETTLED_NS", 0)
    path = Path("file")
    path.write_text("one")
    first, status = digest(path), path.stat()

    with monkeypatch.context() as patch:
        patch.setattr(digests, "open_file", None)
        assert digest(path) == first == hashlib.sha256(b"one").hexdigest()

    while path.stat().st_ctime_ns == status.st_ctime_ns:
        path.write_text("two")
        os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert digest(path) != first


def test_the_digests_of_several_jobs_are_joined_and_those_of_lost_files_dropped(monkeypatch):
    monkeypatch.setattr(digests, "SETTLED_NS", 0)
    for name in "abc":
        Path(name).write_text(name)
        digest(name)
    kept = [file_at(os.path.abspath(name)) for name in "ab"]

    DigestMemo(Store("."), "memo").keep_only(kept)

    assert len(os.listdir("memo")) == 1
    assert list(DigestMemo(Store("."), "memo").known) == kept


def test_storage_that_checks_and_then_writes_warns_that_it_takes_one_writer(caplog, tmp_path):
    Store(f"memory://{uuid.uuid4().hex}").create("manifest", b"mine")
    assert not caplog.text

    Store(f"simplecache::file://{tmp_path}").create("manifest", b"mine")

    assert "Run one writer at a time" in caplog.text


@pytest.mark.parametrize("method", [Store.sizes, Store.remove])
def test_a_folder_that_cannot_be_listed_is_not_taken_for_empty(method, monkeypatch):
    def scandir(path, real=os.scandir):
        if str(path).endswith("inner"):
            raise OSError(errno.EIO, "Input/output error", path)
        return real(path)

    Store("out").write("outer/inner/file", b"")
    with monkeypatch.context() as patch:
        patch.setattr(os, "scandir", scandir)
        with pytest.raises(OSError, match="Input/output error"):
            method(Store("out"), "outer")
