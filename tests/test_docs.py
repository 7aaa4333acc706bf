"""The docs' commands parse, their links resolve, their quotes are the code's, and their marked blocks run."""

import argparse
import ast
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from functools import cache
from itertools import pairwise, product, takewhile
from pathlib import Path
from urllib.parse import unquote

import pytest
from markdown_it import MarkdownIt

from docs import generate
from mtk_assets import read_table
from mtk_assets.cli import build_parser
from mtk_assets.config import load_config
from mtk_assets.definitions import build_definitions
from mtk_assets.demo import DEMO
from mtk_assets.samples import SAMPLES
from mtk_assets.segmenting.settings import WHISPER_FILES
from tests.support.hub import published, put_in_hub_cache, put_stand_ins_in_hub_cache
from tests.support.mimi import published_mimi
from tests.support.weights import GOLDENS

ROOT = Path(__file__).parents[1]
PATTERNS = ["*.md", "docs/*.md", "examples/**/*.md", "mtk_assets/**/*.md", "tests/**/*.md"]
PAGES = [page for pattern in PATTERNS for page in sorted(ROOT.glob(pattern))]
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))


@cache
def tokens(page):
    blocks = MarkdownIt().enable("table").parse(page.read_text())
    return [token for block in blocks for token in [block, *(block.children or [])]]


def mtk_commands(text):
    """The arguments of each line that runs mtk, up to any comment, pipe or redirection."""
    for line in re.findall(r"^ *(?:\$ |srun |[A-Z_]+=\S+ )*mtk (.*)", text.replace("\\\n", " "), re.MULTILINE):
        yield list(takewhile(lambda word: not re.match(r"[|;]|&&|\d?>", word), shlex.split(line, comments=True)))


def relaxed(parser, partial):
    """Values may be placeholders, and a command that is named in a sentence may lack its arguments."""
    parser.allow_abbrev = False
    for group in parser._mutually_exclusive_groups:
        group.required = group.required and not partial
    for action in parser._actions:
        action.type, action.required = None, action.required and not partial
        if isinstance(action, argparse._SubParsersAction):
            for command in action.choices.values():
                relaxed(command, partial)
        elif partial and action.option_strings and action.nargs != 0:
            action.nargs = "*"
    return parser


def parses(parser, words):
    """`[--flag a|b]` is read as `--flag a`."""
    try:
        parser.parse_args([word.strip("[]").partition("|")[0] for word in words if word != "..."])
    except SystemExit as stop:
        return stop.code == 0
    return True


@each_page
def test_commands_parse(page):
    parsers = {"fence": relaxed(build_parser(), partial=False), "code_inline": relaxed(build_parser(), partial=True)}
    code = [token for token in tokens(page) if token.type in parsers and not token.info.startswith("text")]

    wrong = [words for each in code for words in mtk_commands(each.content) if not parses(parsers[each.type], words)]

    assert wrong == []


@pytest.mark.parametrize("name", generate.PAGES)
def test_the_reference_is_current(name):
    is_current = (generate.DOCS / name).read_text() == generate.current_text(name)

    assert is_current, f"docs/{name} no longer matches the code. Run: python -m docs.generate"


def anchors(page):
    titles = [tokens(page)[i + 1].content for i, token in enumerate(tokens(page)) if token.type == "heading_open"]
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


@each_page
def test_links_resolve(page):
    links = [token.attrs[key] for token in tokens(page) for key in ("href", "src") if key in token.attrs]
    links += re.findall(r'<img src="(.*?)"', page.read_text())

    def resolves(link):
        name, _, anchor = unquote(link).partition("#")
        target = page.parent / name if name else page
        return target.exists() and (not anchor or anchor in anchors(target))

    assert [link for link in links if "://" not in link and not resolves(link)] == []


def messages_in_the_source():
    """Each string, with a … for each value that an f-string fills in."""
    for file in (ROOT / "mtk_assets").rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.JoinedStr | ast.Constant):
                parts = getattr(node, "values", [node])
                yield "".join(str(part.value) if isinstance(part, ast.Constant) else "…" for part in parts)


def test_the_common_errors_are_the_codes_own_messages():
    quoted = re.findall(r"^\| `(.*?)` \|", (ROOT / "docs/errors.md").read_text(), re.MULTILINE)
    messages = "\n".join(messages_in_the_source())

    assert len(quoted) > 10
    assert [words for words in quoted if words not in messages] == []


def test_the_readme_lists_every_page():
    listed = set(re.findall(r"\(docs/([\w-]+\.md)\)", (ROOT / "README.md").read_text()))

    assert {page.name for page in ROOT.glob("docs/*.md")} - listed == set()


def test_the_readmes_graph_is_the_assets_own():
    (graph,) = [token.content for token in tokens(ROOT / "README.md") if token.info == "mermaid"]
    chains = [[step.split("&") for step in line.replace(" ", "").split("-->")] for line in graph.splitlines()[1:]]
    drawn = {edge for chain in chains for before, after in pairwise(chain) for edge in product(before, after)}
    names = {name for edge in drawn for name in edge}

    assets = build_definitions(lambda: load_config(DEMO)).assets
    edges = {(dep.to_user_string(), asset.key.to_user_string()) for asset in assets for dep in asset.dependency_keys}

    assert drawn == {edge for edge in edges if set(edge) <= names}


def marked_blocks(page):
    return [token for token in tokens(page) if token.info in ("sh run", "python run")]


def run_as_typed(page):
    """The page's marked blocks, in one shell, with the checkpoints in the folder `hub`. Returns their stdout.

    They must print what the page shows, which is the output of published weights.
    """
    script = [
        block.content if block.info == "sh run" else f"python - << 'PYTHON'\n{block.content}PYTHON\n"
        for block in marked_blocks(page)
    ]
    variables = {"HF_HUB_CACHE": str(Path("hub").absolute()), "PATH": f"{Path(sys.executable).parent}:{os.defpath}"}
    done = subprocess.run(["sh", "-exc", "".join(script)], env=os.environ | variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-5000:]
    printed = re.sub(r"(?m)^\+ .*", "", done.stdout + done.stderr).replace("stand-in ", "")
    shown = [line for token in tokens(page) if token.info == "text printed" for line in token.content.splitlines()]
    assert [line for line in shown if line not in printed] == []
    return done.stdout


@pytest.mark.slow
def test_the_readme_leads_from_real_speech_to_a_dataset_of_the_published_mimis_tokens():
    put_in_hub_cache("kyutai/mimi", published_mimi())
    shutil.copytree(SAMPLES / "speech", "mtk_assets/samples/speech")

    printed = run_as_typed(ROOT / "README.md")

    table, dataset = (json.loads(line) for line in printed.splitlines() if line.startswith("{"))
    assert (table["stand_in"], table["encoded"], dataset["with_text"]) == (False, 4, 4)
    assert table["agreement"]["equal"] > 0


@pytest.mark.slow
def test_the_guide_to_pretraining_leads_to_a_model_that_learns_the_published_mimis_tokens():
    put_in_hub_cache("kyutai/mimi", published_mimi())
    Path("examples").symlink_to(ROOT / "examples")
    shutil.copytree(SAMPLES / "speech", "recordings")

    printed = run_as_typed(ROOT / "docs/training.md")

    first, *_, last = map(float, re.findall(r"step \d+: loss (.*)", printed))
    assert last < first - 1


@pytest.mark.slow
def test_the_tutorial_prints_what_it_shows():
    put_in_hub_cache("kyutai/mimi", published_mimi())

    run_as_typed(ROOT / "docs/tutorial.md")

    assert read_table("project/mtk-data/mimi_tokens").ids.map(list).equals(read_table("tokens").ids.map(list))


ON_PUBLISHED_WEIGHTS = ("README.md", "tutorial.md", "training.md")
TOPICS = [page for page in PAGES if marked_blocks(page) and page.name not in ON_PUBLISHED_WEIGHTS]


@pytest.mark.slow
@pytest.mark.parametrize("page", TOPICS, ids=lambda page: page.name)
def test_a_topics_examples_run_on_stand_ins(page):
    stand_ins = put_stand_ins_in_hub_cache()
    Path("examples").symlink_to(ROOT / "examples")
    if "openai/whisper-base" in "".join(block.content for block in marked_blocks(page)):
        put_in_hub_cache("openai/whisper-base", published("openai/whisper-base", WHISPER_FILES))
    for folder in ("clips", "recordings"):
        shutil.copytree(SAMPLES / "speech", folder)
    shutil.copytree(stand_ins["parity"] / "captures", "captures")
    shutil.copytree(GOLDENS / "cosmos/frames", ".", dirs_exist_ok=True)  # f0.png to f7.png
    shutil.copy(SAMPLES / "speech/austen-0880.wav", "talk.wav")
    shutil.copy(SAMPLES / "video/city_portrait_226x402_2997fps.mp4", "clips/clip.mp4")

    run_as_typed(page)
