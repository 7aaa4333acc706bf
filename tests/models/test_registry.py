import json
import os
import pickle
import re
import subprocess
import sys
from pathlib import Path

import pytest
import soundfile

from mtk_assets import read_table
from mtk_assets.dataset import AVLMDataModule
from mtk_assets.models.registry import TOKENIZERS
from tests.support.clips import write_wav
from tests.support.loudness import digits_of
from tests.support.servers import ROOT

# What `dagster asset materialize --select '*'` and a tick of the sensor do, and then some commands, in one process.
PROJECT = """
import dagster as dg
from mtk_assets.cli import main
from mtk_assets.definitions import defs

assert defs.resolve_implicit_global_asset_job_def().execute_in_process().success
repository = defs.get_repository_def()
context = dg.build_sensor_context(dg.DagsterInstance.ephemeral(), repository_def=repository)
(request,) = repository.get_sensor_def("on_change").evaluate_tick(context).run_requests
print(*sorted(key.to_user_string() for key in request.asset_selection))
for command in ["status", "gc", "doctor", "fetch", "parity tokens typed data/loudness_tokens"]:
    assert main(command.split()) == 0, command
"""


@pytest.mark.parametrize("spec", TOKENIZERS, ids=lambda spec: spec.name)
def test_a_spec_can_be_sent_to_a_worker(spec):
    assert pickle.loads(pickle.dumps(spec)) == spec


@pytest.mark.slow
def test_another_packages_tokenizer_goes_from_the_command_line_through_dagster_to_a_batch():
    (info := Path("site/loudness-1.0.dist-info")).mkdir(parents=True)
    (info / "METADATA").write_text("Name: loudness\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text("[mtk.tokenizers]\nloudness = tests.support.loudness:LOUDNESS\n")
    paths = [str(info.parent.absolute()), str(ROOT), *filter(None, [os.environ.get("PYTHONPATH")])]
    settings = 'storage.root = "data"\ntraining.val_share = 0\nautomation.settle_seconds = 0\n'
    Path("mtk.toml").write_text(settings + 'levels = {sources = "in", digits = 4}')
    expected = digits_of(soundfile.read(write_wav("in/talk.wav", seconds=2), dtype="float32")[0], 4).ids

    def python(script, *args):
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(paths)}
        done = subprocess.run([sys.executable, "-c", script, *args], env=environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout

    typed = python(
        "import sys, mtk_assets.cli as cli; sys.exit(cli.main())", "loudness", "tokenize", "in", "--out", "typed"
    )
    shown = python(PROJECT)

    assert json.loads(typed)["agreement"]["equal"] == expected.size == 160
    assert read_table("typed").ids[0].tolist() == expected.ravel().tolist()
    assert "energon_dataset loudness_checkpoint loudness_sources loudness_tokens token_parity_report\n" in shown
    assert all(words in shown for words in ("data/loudness_tokens\n  version  1", "levels.checkpoint", "[levels]\n"))
    module = AVLMDataModule("data/energon_dataset", num_workers=0, pin_memory=False)
    text = module.vocabulary.decode(next(iter(module.train_dataloader()))["tokens"][0])
    assert list(map(int, re.findall("<level_([0-9]+)>", text))) == (expected + [0, 10, 20, 30]).ravel().tolist()  # noqa: RUF005
