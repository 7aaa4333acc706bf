"""Read a checkpoint's JSON files."""

import json
from pathlib import Path
from typing import Any

from mtk_assets.errors import InputError


def read_json(path: Path) -> dict[str, Any]:
    try:
        if isinstance(value := json.loads(path.read_bytes()), dict):
            return value
    except ValueError as error:
        raise InputError(path, f"is not valid JSON ({error}). Download it again.") from None
    raise InputError(path, "is not a JSON object. Download it again.")
