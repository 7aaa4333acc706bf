"""mtk demo"""

import argparse
import logging
import os
import shlex
import sys
from pathlib import Path
from typing import Any

from mtk_assets.cli.init import DAGSTER_YAML
from mtk_assets.cli.status import describe_table
from mtk_assets.config import Config, config_file, load_config
from mtk_assets.core.digests import digest_of
from mtk_assets.core.locks import device_lock
from mtk_assets.core.settings import STAND_IN
from mtk_assets.demo import DEMO, demo_settings, require_no_real_data, save_settings
from mtk_assets.errors import InputError, MtkError
from mtk_assets.models.mimi.spec import MIMI, MimiSettings
from mtk_assets.models.registry import TOKENIZERS
from mtk_assets.pipeline.spec import TokenizerSpec
from mtk_assets.sources.listing import list_sources

log = logging.getLogger(__name__)


def register(commands: Any) -> None:
    parser = commands.add_parser("demo", help="run the main assets through Dagster, on sample media or on your own")
    parser.add_argument("--media", type=Path, metavar="DIR", help="tokenize this folder, with the published weights")
    parser.add_argument("--stand-ins", action="store_true", help="use small stand-in weights for every model, Mimi too")
    parser.set_defaults(run=_demo)


def _demo(args: argparse.Namespace) -> None:
    if args.media:
        settings, left_out = for_own_media(args.media.expanduser(), args.stand_ins)
    else:
        settings, left_out = for_samples(args.stand_ins), []
    config, home = load_config(settings), _dagster_home()
    require_no_real_data(config)
    not_run = f"Skipped, with no checkpoint: {', '.join(left_out)}. To try them anyway, pass --stand-ins (STAND_INS=1)."
    try:
        _materialize(config, home)
    except MtkError:
        if left_out:  # which may be why there was nothing to export
            print(not_run, file=sys.stderr)
        raise

    print("Done. The tables are:")
    for spec in config.tokenizers:
        print(f"\n{describe_table(config.storage.location(spec.tokens_asset))}")
        if spec.decodes and spec.modality == "audio":
            _decode_a_row(config, spec)
    if left_out:
        print(f"\n{not_run}")
    for page in sorted(Path(config.storage.root).glob("*_parity_report/*.html")):
        print(f"\n{page.parent.name} passed: {page}")
    if config.engine.model:
        from mtk_assets.engine.chain import PROFILE
        from mtk_assets.engine.profile import Profile

        print(f"\n{Profile.model_validate_json(Path(config.storage.root, PROFILE).read_bytes()).verdict}")
    print(f"\nTo see training batches: mtk dataset preview {shlex.quote(f'{config.storage.root}/energon_dataset')}")
    print(f"All assets are under {config.storage.root}. Read a table with pandas.read_parquet('TABLE/current').")
    opener = f"MTK_CONFIG={shlex.quote(str(settings))} " if args.media or args.stand_ins or config_file() else ""
    if Path("Makefile").exists() and home == Path(".dagster").absolute():
        print(f"To open the UI: {opener}make ui")
    else:
        print(f"To open the UI: {opener}DAGSTER_HOME={shlex.quote(str(home))} dagster dev -m mtk_assets.definitions")


def _decode_a_row(config: Config, spec: TokenizerSpec) -> None:
    from mtk_assets.media.writing import write_audio
    from mtk_assets.pipeline.audio import ids_of_rows
    from mtk_assets.tables.table import Table

    table = Table(config.storage.location(spec.tokens_asset))
    manifest, out = table.manifest(), Path(config.storage.root, f"{spec.name}_decoded.wav")
    for row in next(table.parts(manifest)).slice(0, 1).to_pylist():
        model, ids = config.open_model(spec), ids_of_rows([row], manifest.recipe)
        with device_lock(config.gpu.device):
            write_audio(out, model.decode(model.decoder(), ids), model.sample_rate)
        noise = " (noise, since the weights are a stand-in)" if manifest.recipe.stand_in else ""
        print(f"  To hear {row['source']} decoded from its ids{noise}, play {out}")


def _dagster_home() -> Path:
    """Where Dagster records the run, so that the UI can show it later."""
    home = Path(os.environ.get("DAGSTER_HOME") or ".dagster").absolute()
    if not home.exists():
        home.mkdir(parents=True)
        (home / "dagster.yaml").write_text(DAGSTER_YAML)
    return home


def _materialize(config: Config, home: Path) -> None:
    import dagster as dg

    from mtk_assets.project import build_definitions
    from mtk_resources.dagster_internals import job_of_all_assets, read_run_log

    job = job_of_all_assets(build_definitions(lambda: config))
    # Dagster's console log is mostly its own bookkeeping. All of it is in the UI.
    quiet = {"loggers": {"console": {"config": {"log_level": "CRITICAL"}}}}
    print("Running the assets through Dagster.", file=sys.stderr)
    with dg.DagsterInstance.local_temp(str(home)) as instance:
        result = job.execute_in_process(run_config=quiet, instance=instance, raise_on_error=False)
        ran = read_run_log(instance, result.run_id)

    faults = [f"{each.step}: {each.traceback}" if each.traceback else each.message for each in ran.failed_steps]
    for _, check in ran.failed_checks:
        if check.description not in faults:
            fault = f"{check.asset_key.to_user_string()} failed its check {check.check_name}. {check.description or ''}"
            if check.severity == dg.AssetCheckSeverity.WARN:
                print(f"warning: {fault}", file=sys.stderr)
            else:
                faults.append(fault)
    if faults or not result.success:
        error = MtkError("\nmtk: ".join(dict.fromkeys(faults)) or "the run failed. The UI has its log.")
        error.exit_code = max([MtkError.exit_code, *(failed.exit_code for failed in ran.failed_steps)])
        raise error


def for_samples(stand_ins: bool = False) -> Path:
    """Write the sample media's mtk.toml. Only Mimi gets its published weights, which are small and not gated."""
    if stand_ins:
        return save_settings(DEMO)
    published = MimiSettings()
    log.info("Getting %s (385 MB, unless it is in the cache).", published.checkpoint)
    try:
        MIMI.find_checkpoint(published, load_config(DEMO).hub)
    except InputError as error:
        log.warning("The demo uses a stand-in for Mimi, whose ids mean nothing. %s", error)
    return save_settings(demo_settings())


def for_own_media(media: Path, stand_ins: bool) -> tuple[Path, list[str]]:
    """Write an mtk.toml for a user's media. Returns it, and the tokenizers left out for having no checkpoint."""
    media = Path(os.path.abspath(media))
    found = {modality: bool(list_sources(media, modality)) for modality in {spec.modality for spec in TOKENIZERS}}
    if not (wanted := [spec for spec in TOKENIZERS if spec.section in DEMO and found[spec.modality]]):
        raise InputError(media, "holds no video, audio or frames. Give a folder that does.")
    section = {"sources": media, **({"checkpoint": STAND_IN} if stand_ins else {})}
    sections = {spec.section: section for spec in wanted}
    config, left_out = load_config(sections), []
    for spec in wanted:
        try:
            spec.find_checkpoint(config.section_of(spec), config.hub)
        except InputError as error:
            log.warning("%s is left out. %s", spec.title, error)
            left_out.append(spec.title)
            del sections[spec.section]
    if not sections:
        cause = (
            "no tokenizer has a checkpoint, for the reasons above. To try mtk without, pass --stand-ins (STAND_INS=1)."
        )
        raise InputError(media, cause)
    name = f"{media.name}-{digest_of(str(media))[:8]}{'-stand-in' if stand_ins else ''}"
    return save_settings({"storage": {"root": f"mtk-data/{name}"}, **sections}), left_out
