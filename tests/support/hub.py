"""Checkpoints as the Hugging Face hub holds them: in its cache, or behind a local server that answers as it does."""

import hashlib
import json
import os
import re
import shutil
import subprocess
import sys
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from huggingface_hub import constants

from mtk_assets.checkpoints.hub import HubClient
from mtk_assets.cli.fetch import GROUPS, finders
from mtk_assets.config import load_config

COMMIT = "c0ffee" * 6 + "c0ff"
COSMOS = "nvidia/Cosmos-0.1-Tokenizer-DV8x16x16"
GLM_TTS = "zai-org/GLM-TTS"
QWEN = "Qwen/Qwen3-TTS-12Hz-0.6B-CustomVoice"
QWEN_TOKENIZER = "Qwen/Qwen3-TTS-Tokenizer-12Hz"
WHISPER, WHISPER_CONFIG = "openai/whisper-large-v3-turbo", '{"model_type": "whisper"}'


def published(repo, files, revision=None):
    """A folder with these real files, fetched in a process that can reach the user's hub and its cache."""
    call = f"snapshot_download({repo!r}, revision={revision!r}, allow_patterns={list(files)})"
    command = [sys.executable, "-c", f"from huggingface_hub import snapshot_download; print({call})"]
    variables = os.environ | json.loads(os.environ["USER_HUB_VARIABLES"])
    environment = {name: value for name, value in variables.items() if value is not None}
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    if done.returncode:
        give_up = pytest.fail if os.environ.get("CI") == "true" else pytest.skip
        give_up(f"{repo} could not be fetched: {done.stderr.strip().splitlines()[-1]}")
    return Path(done.stdout.splitlines()[-1])


def snapshot(repo):
    return Path("hub", f"models--{repo.replace('/', '--')}", "snapshots", COMMIT)


def put_in_hub_cache(repo, folder, subfolder=""):
    shutil.copytree(folder, snapshot(repo) / subfolder)
    (snapshot(repo).parents[1] / "refs").mkdir()
    (snapshot(repo).parents[1] / "refs/main").write_text(COMMIT)
    return HubClient(cache_dir="hub", offline=True)


def put_stand_ins_in_hub_cache():
    """Under the published names. Returns each group's folder."""
    config = load_config({group: {"checkpoint": "stand-in"} for group in GROUPS})
    folders = {group: find().folder for group, find in finders(config, HubClient(offline=True)).items()}
    put_in_hub_cache(COSMOS, folders["video"])
    put_in_hub_cache(GLM_TTS, folders["speech"], "speech_tokenizer")
    put_in_hub_cache("kyutai/mimi", folders["mimi"])
    put_in_hub_cache(QWEN_TOKENIZER, folders["qwen3"])
    put_in_hub_cache(QWEN, folders["parity"], "speech_tokenizer")
    Path("whisper").mkdir()
    Path("whisper/config.json").write_text(WHISPER_CONFIG)  # enough to be fetched, and not to transcribe
    put_in_hub_cache(WHISPER, "whisper")
    return folders


@contextmanager
def hub_server(repos, monkeypatch, commit=COMMIT, refuse_files=None):
    """`repos` maps each name to {path: bytes}, or to an HTTP status. Yields the list of requests."""
    requests = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            requests.append(self)
            repo, rest = re.match(r"(?:/api/models)?/([^/]+/[^/?]+)([^?]*)", self.path).groups()
            files, status = repos.get(repo, 404), 200
            if rest.startswith("/resolve/") and refuse_files:
                files = refuse_files
            if isinstance(files, int):
                status, body = files, b""
            elif rest.startswith("/resolve/"):
                body = files[rest.split("/", 3)[3]]
            elif rest.startswith("/tree/"):
                tree = [{"type": "file", "path": path, "size": len(data), "oid": "0"} for path, data in files.items()]
                body = json.dumps(tree).encode()
            else:
                body = json.dumps({"id": repo, "sha": commit, "siblings": [{"rfilename": f} for f in files]}).encode()
            self.send_response(status)
            self.send_header("Content-Length", str(len(body)))
            self.send_header("ETag", hashlib.sha1(body).hexdigest())
            self.send_header("X-Repo-Commit", commit)
            self.end_headers()
            self.wfile.write(body if self.command == "GET" else b"")

        do_HEAD = do_GET

        def log_message(self, *args):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        url = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", url + "/{repo_id}/resolve/{revision}/{filename}")
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setenv("HF_TOKEN", "hf_not_a_real_token")
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield requests
        finally:
            server.shutdown()
