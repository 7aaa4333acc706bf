"""mtk init"""

import argparse
import re
import shlex
import textwrap
from pathlib import Path
from typing import Any

from mtk_assets.config import Config
from mtk_assets.core.files import read_text
from mtk_assets.core.settings import Section
from mtk_assets.demo import DEMO, toml_line
from mtk_assets.models.registry import TOKENIZERS

DEFINITIONS = "mtk_assets.definitions"
DAGSTER_YAML = "telemetry:\n  enabled: false\n"
# dg looks for a module of the project's own. The location has the name that workspace.yaml gives it, so that
# `dg dev` and `dagster dev` share the sensor's cursor, and what is switched on.
DG_MODULE = "mtk_project"
DG_TOML = f"""\
directory_type = "project"

[project]
root_module = "{DG_MODULE}"
defs_module = "{DG_MODULE}"
code_location_target_module = "{DEFINITIONS}"
code_location_name = "{DEFINITIONS}"
"""

HEADER = f"""\
# mtk's settings. Each "# key = value" shows a default, and a key with no value is unset.
# Relative paths start from this folder, and a variable MTK_<SECTION>_<KEY> wins over this file.
# To begin, set sources under {" or ".join(f"[{spec.section}]" for spec in TOKENIZERS)}. Corpora come last.
"""
CORPORA = """\
## Any number of further corpora. Each inherits the sections above, but for sources, deps and out.
## [corpus.NAME.mimi]
## sources = "PATH"
## [corpus.NAME.training]
## weight = 1
"""
# The only lines in force. They give bs_opt something to measure, and cannot touch the user's media.
TRIAL = {"engine.model": DEMO["engine"]["model"], "engine.video": DEMO["engine"]["video"]}


def register(commands: Any) -> None:
    parser = commands.add_parser("init", help="set up a folder as a Dagster project, keeping its existing files")
    parser.add_argument(
        "folder", nargs="?", default=".", type=Path, metavar="DIR", help="the folder (default: the working folder)"
    )
    parser.set_defaults(run=_init)


def _init(args: argparse.Namespace) -> None:
    folder = args.folder.expanduser().resolve()
    files = {
        "mtk.toml": "\n".join([HEADER, *(_section(name, type(section)) for name, section in Config()), CORPORA]),
        "workspace.yaml": f"load_from:\n  - python_module: {DEFINITIONS}\n",
        "env.sh": _exports(folder),
        ".dagster/dagster.yaml": DAGSTER_YAML,
    }
    if not (is_theirs := _is_dg_project(folder)):
        module = f"src/{DG_MODULE}.py" if (folder / "src").is_dir() else f"{DG_MODULE}.py"  # as dg looks for it
        files |= {"dg.toml": DG_TOML, module: f'"""dg needs a module here. The assets are in {DEFINITIONS}."""\n'}
    (folder / ".dagster").mkdir(parents=True, exist_ok=True)
    for name, text in files.items():
        try:
            with open(folder / name, "x", encoding="utf-8", errors="surrogateescape") as file:
                file.write(text)
            print(f"Wrote {folder / name}")
        except FileExistsError:
            print(f"Kept  {folder / name}")
    if is_theirs:
        print(
            "\nThis is a dg project of your own. For mtk's assets, put this in a module of its defs folder:\n"
            "    from mtk_assets import mtk_definitions\n"
            f"    defs = mtk_definitions({str(folder / 'mtk.toml')!r})"
        )
        return
    print(
        f"\nIn each new shell:  cd {shlex.quote(str(folder))} && . ./env.sh\n"
        "Try the demo:       mtk demo\n"
        "For your media:     set sources in mtk.toml, then: dg launch --assets '*'\n"
        "Open the UI:        dg dev"
    )


def _is_dg_project(folder: Path) -> bool:
    """Whether the folder is the user's own dg project, which a dg.toml of mtk's would hide."""
    if (folder / "dg.toml").exists():
        return DG_MODULE not in read_text(folder / "dg.toml")
    pyproject = folder / "pyproject.toml"
    return pyproject.exists() and bool(re.search(r"^\s*\[tool\.dg[].]", read_text(pyproject), re.MULTILINE))


def _section(name: str, section: type[Section]) -> str:
    lines = [f"[{name}]"]
    for key, field in section.model_fields.items():
        # A subclass that changes a default does not repeat the description.
        inherited = (getattr(base, "model_fields", {}).get(key) for base in section.__mro__)
        description = next((each.description for each in inherited if each and each.description), "")
        lines += textwrap.wrap(description, 120, initial_indent="## ", subsequent_indent="## ")
        default = field.get_default(call_default_factory=True)
        if trial := TRIAL.get(f"{name}.{key}"):
            lines.append(f"{toml_line(key, trial)}  # to try bs_opt: replace it, or delete both")
        else:
            lines.append(f"# {key} =" if default is None else f"# {toml_line(key, default)}")
    return "\n".join(lines) + "\n"


def _exports(folder: Path) -> str:
    variables = {
        "MTK_CONFIG": folder / "mtk.toml",
        "DAGSTER_HOME": folder / ".dagster",
        "DAGSTER_CLI_ASSET_MATERIALIZE_MODULE_NAME": DEFINITIONS,  # that command ignores workspace.yaml
    }
    note = "# Source this in each new shell. If the folder moves, delete this file and run `mtk init` again.\n"
    return note + "".join(f"export {name}={shlex.quote(str(value))}\n" for name, value in variables.items())
