import re
import subprocess
from pathlib import Path

import pytest
import yaml

from mtk_assets.config import KEYS, Config, config_file, load_config
from mtk_assets.definitions import build_definitions
from mtk_assets.demo import DEMO, save_settings
from tests.support.servers import WORKSPACE


def test_a_new_project_has_bs_opt_and_would_tokenize_with_the_published_weights(mtk):
    assert mtk("init").code == 0

    assets = {asset.key.to_user_string() for asset in build_definitions(load_config).assets}
    assert assets == {"onnx_model", "dynamic_engine", "bs_opt", "production_engine"}
    config = load_config()
    assert config.engine.video.is_file()
    assert config.model_copy(update={"engine": Config().engine}) == Config()


def test_every_setting_is_listed_and_each_default_can_be_uncommented(mtk):
    mtk("init")
    text, before = Path("mtk.toml").read_text(), load_config()

    Path("mtk.toml").write_text(re.sub(r"^# (\w+ = )", r"\1", text, flags=re.MULTILINE))

    assert load_config() == before
    assert re.findall(r"^## .*\n(?:# )?(\w+) =", text, re.MULTILINE) == [key.partition(".")[2] for key in KEYS]


def test_the_exports_work_from_anywhere_whatever_the_folders_name(mtk):
    folder = Path("""new/it's "my" $HOME `é`""").absolute()
    mtk("init", folder)

    script = '. "$0" && printenv MTK_CONFIG DAGSTER_HOME DAGSTER_CLI_ASSET_MATERIALIZE_MODULE_NAME'
    settings, home, module = subprocess.check_output(["sh", "-c", script, folder / "env.sh"], text=True).splitlines()

    assert load_config(Path(settings)).storage.root == str(folder / "mtk-data")
    assert yaml.safe_load(Path(home, "dagster.yaml").read_text()) == {"telemetry": {"enabled": False}}
    assert module == "mtk_assets.definitions"
    assert (folder / "workspace.yaml").read_text() == WORKSPACE.read_text()


def test_the_settings_are_found_wherever_dg_finds_the_project(mtk, monkeypatch):
    mtk("init")
    root = Path.cwd()
    Path("talks/2024").mkdir(parents=True)
    monkeypatch.chdir("talks/2024")
    assert load_config().storage.root == str(root / "mtk-data")

    (root / "dg.toml").unlink()

    assert config_file() is None


def test_nothing_is_overwritten(mtk):
    Path("mtk.toml").write_text("not even TOML")
    Path("workspace.yaml").symlink_to("elsewhere.yaml")

    result = mtk("init", ".")

    assert (result.code, result.out.count("Kept"), result.out.count("Wrote")) == (0, 2, 4)
    assert Path("mtk.toml").read_text() == "not even TOML"
    assert not Path("elsewhere.yaml").exists()


@pytest.mark.parametrize(
    ("name", "text"), [("pyproject.toml", '[tool.dg]\ndirectory_type = "project"'), ("dg.toml", "[project]")]
)
def test_a_dg_project_of_the_users_own_is_not_hidden(name, text, mtk):
    Path(name).write_text(text)

    assert "defs = mtk_definitions(" in mtk("init").out.splitlines()[-1]

    assert {path.name for path in Path().iterdir()} == {name, "mtk.toml", "workspace.yaml", "env.sh", ".dagster"}


def test_a_file_is_no_project_folder(mtk):
    Path("taken").touch()

    result = mtk("init", "taken")

    assert (result.code, "taken" in result.err) == (2, True)


def test_the_demos_saved_settings_are_the_demo():
    assert load_config(save_settings(DEMO)) == load_config(DEMO)
