"""The user's GLM-TTS checkout as an upstream check.

It runs in a child process, because it needs an older transformers than mtk does.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from mtk_assets.core.digests import digest_of, file_digest
from mtk_assets.errors import CheckFailed, Mismatch, brief
from mtk_assets.models.whispervq.spec import MODEL_CODE
from mtk_assets.pipeline.model import DeviceLock, Model
from mtk_assets.pipeline.verifier import Verifier
from mtk_assets.sources.source import Source
from mtk_assets.tables.agreement import Agreement

CHILD = Path(__file__).with_name("upstream_child.py")
START_SECONDS, SECONDS_PER_WINDOW = 600, 120  # after which a child is taken to hang

Case = tuple[str, np.ndarray, np.ndarray]  # a name, one window's samples, and mtk's ids for them


class Upstream:
    def __init__(self, folder: Path, python: Path | None, model: Model, lock: DeviceLock) -> None:
        self.folder, self.python, self.model, self.lock = folder, python or Path(sys.executable), model, lock

    @property
    def name(self) -> str:
        code = [file_digest(file) for file in sorted(self.folder.glob(MODEL_CODE))]
        return f"{self.folder} (code {digest_of(code)[:8]})"

    def verify(self, cases: list[tuple[Source, np.ndarray]]) -> Agreement:
        windows = [(source.name, next(self.model.items(source)).data, ids) for source, ids in cases]
        with self.lock(self.model.gpu.device):
            return self.compare(windows)

    def compare(self, cases: list[Case]) -> Agreement:
        """Raises Mismatch for more than a near-tie, and CheckFailed if the checkout cannot run."""
        verifier, agreement = Verifier(self.model), Agreement()
        for (name, samples, ours), theirs in zip(cases, self._run([case[1] for case in cases]), strict=True):
            if len(theirs) != len(ours):
                raise Mismatch(f"{name}: the checkout {self.folder} gives {len(theirs)} ids, and mtk {len(ours)}.")
            distance = 0.0
            if (ours != theirs).any():  # only the reference's latents can tell a near-tie from a fault
                distance = float(verifier.judge(verifier.expected(samples)._replace(ids=ours), theirs).distances.max())
            agreement += Agreement(items=1, ids=len(ours), equal=int((ours == theirs).sum()), distance=distance)
            if fault := self.model.gate.fault(agreement):
                raise Mismatch(
                    f"{name}: mtk's ids do not match those of the checkout {self.folder}: {fault}, with {agreement}. "
                    "Do not use them. If the checkout is unchanged from upstream, report this."
                )
        return agreement

    def _run(self, windows: list[np.ndarray]) -> list[np.ndarray]:
        if not any(self.folder.glob(MODEL_CODE)):
            raise self._cannot_run(f"it has no {MODEL_CODE}")
        with tempfile.TemporaryDirectory() as scratch:
            given, answer = Path(scratch, "windows.npz"), Path(scratch, "ids.json")
            np.savez(given, *windows)
            arguments = [self.folder, self.model.checkpoint.folder, self.model.device, given, answer]
            try:
                # On stdin, the script does not put mtk's folder on the child's import path.
                child = subprocess.run(
                    [self.python, "-B", "-", *map(str, arguments)],
                    input=CHILD.read_bytes(),
                    capture_output=True,
                    cwd=scratch,
                    timeout=START_SECONDS + SECONDS_PER_WINDOW * len(windows),
                )
            except subprocess.TimeoutExpired as error:
                raise self._cannot_run(f"no answer in {error.timeout:.0f} s") from None
            except OSError as error:
                raise self._cannot_run(brief(error)) from None
            if child.returncode or not answer.exists():
                last_line = child.stderr.decode(errors="replace").strip().rpartition("\n")[2]
                raise self._cannot_run(last_line.rstrip(".") or f"exit status {child.returncode}")
            return [np.array(ids, np.int32) for ids in json.loads(answer.read_text())]

    def _cannot_run(self, cause: str) -> CheckFailed:
        return CheckFailed(
            f"{self.folder}: this checkout cannot run under {self.python}: {cause}. GLM-TTS needs transformers 4.57: "
            "name such a Python with --reference-python or the setting speech.reference_python."
        )
