import os
import subprocess
import sys
import tempfile
import threading
from types import SimpleNamespace

import pytest
import torch

from mtk_assets.core.locks import _on_this_host, device_lock

HOLDER = """
import sys
from mtk_assets.core.locks import device_lock
with device_lock("cuda:1"):
    print(flush=True)
    sys.stdin.read()
"""


def test_a_step_waits_for_its_own_device_only_and_a_killed_holder_frees_it(caplog):
    caplog.set_level("INFO", "mtk_assets")
    entered = threading.Event()

    def step():
        with device_lock("cuda:1"):
            entered.set()

    with subprocess.Popen([sys.executable, "-c", HOLDER], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        holder.stdout.readline()
        with device_lock("cuda:0"):
            assert caplog.text == ""
        threading.Thread(target=step, daemon=True).start()
        while f"Waiting for another mtk step to finish on {_on_this_host('cuda:1')}" not in caplog.text:
            assert not entered.wait(0.01)
        assert not entered.wait(0.1)

        holder.kill()

        assert entered.wait(30)


@pytest.mark.parametrize(
    ("device", "name"), [("auto", "GPU a1"), ("cuda", "GPU a1"), ("cuda:1", "GPU b2"), ("cpu", "cpu")]
)
def test_a_gpu_goes_by_its_uuid(device, name, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "init", lambda: None)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda number: SimpleNamespace(uuid=["a1", "b2"][number]))

    assert _on_this_host(device) == name


def test_a_step_does_not_wait_for_itself(caplog):
    caplog.set_level("INFO", "mtk_assets")

    with device_lock("cuda:1"), device_lock("cuda:1,cuda:0"):
        assert caplog.text == ""


def test_other_users_can_open_a_lock_that_was_made_under_a_private_umask(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    before = os.umask(0o077)
    try:
        with device_lock("cpu"):
            assert (tmp_path / "mtk-device-cpu").stat().st_mode & 0o777 == 0o755
    finally:
        os.umask(before)
