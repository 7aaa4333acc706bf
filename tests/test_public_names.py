"""The names that the user docs show, a line each. To rewrite the list: python -m tests.test_public_names"""

import argparse
import inspect
import json
import os
from pathlib import Path
from typing import Literal, get_args, get_origin
from unittest import mock

import mtk_assets.dataset
from docs.generate import members
from mtk_assets.cli import build_parser
from mtk_assets.config import OTHER_VARIABLES, Config, load_config
from mtk_assets.definitions import build_definitions
from mtk_assets.demo import DEMO

SNAPSHOT = Path(__file__).with_name("public_names.txt")
REWRITE = "python -m tests.test_public_names"


def python_names():
    yield "mtk_assets.definitions.defs"
    for module in (mtk_assets, mtk_assets.dataset):
        for name in module.__all__:
            yield from described(f"{module.__name__}.{name}", getattr(module, name))


def described(name, value):
    yield name
    if inspect.isclass(value):
        if issubclass(value, Exception):  # users catch these, and do not make them
            yield from (f"{name} is a {base.__name__}" for base in value.__bases__)
            return
        for key, member in members(value).items():
            yield from described(f"{name}.{key}", member)
    if callable(value):
        # A line for each parameter, so that a new optional one changes no old line.
        parameters = [each for each in inspect.signature(value).parameters.values() if each.name != "self"]
        for place, parameter in enumerate(parameters, 1):
            where = f"{place}: " if parameter.kind == parameter.POSITIONAL_OR_KEYWORD else ""
            yield f"{name}({where}{parameter.replace(annotation=parameter.empty)})"


def commands(parser):
    yield parser.prog
    positional = [action for action in parser._actions if not action.option_strings]
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            yield from (line for command in action.choices.values() for line in commands(command))
        elif action.dest != "help":
            for flag in action.option_strings or [f"argument {positional.index(action) + 1}"]:
                facts = [f"takes {1 if action.nargs is None else action.nargs}"]
                facts += ["required"] if action.required and action.nargs != "*" else []
                facts += [] if action.default in (None, argparse.SUPPRESS) else [f"default {action.default}"]
                yield f"{parser.prog} {flag} ({', '.join(facts)})"
                yield from (f"{parser.prog} {flag} {choice}" for choice in action.choices or [])


def dagster_names():
    with mock.patch.dict(os.environ, MTK_WEBHOOK_URL="set"):
        defs = build_definitions(lambda: load_config(DEMO))
    for asset in defs.assets:
        yield f"asset {asset.key.to_user_string()} in {asset.group_names_by_key[asset.key]}"
        yield from (f"check {key.to_user_string()}" for key in asset.check_keys)
        fields = getattr(asset.op.config_schema.config_type, "fields", [])
        yield from (f"op {asset.op.name} config {field}" for field in fields)
    yield from (f"resource {name}" for name in defs.resources if name in ("storage", "gpu", "hub"))
    yield from (f"sensor {sensor.name}" for sensor in defs.sensors)
    yield from (f"schedule {schedule.name}" for schedule in defs.schedules)
    yield from (f"job {job.name}" for job in defs.resolve_all_job_defs() if job.name.startswith("confirm"))


def settings():
    yield from (f"variable {name}" for name in OTHER_VARIABLES)
    for name, section in Config():
        for key, field in type(section).model_fields.items():
            yield f"setting {name}.{key} = {json.dumps(field.get_default(call_default_factory=True))}"
            yield from (f"setting {name}.{key} accepts {word}" for word in literals(field.annotation))


def literals(annotation):
    if get_origin(annotation) is Literal:
        return get_args(annotation)
    return [word for part in get_args(annotation) for word in literals(part)]


def public_names():
    return {*python_names(), *commands(build_parser()), *dagster_names(), *settings()}


def test_the_list_of_public_names_is_current():
    listed, found = set(SNAPSHOT.read_text().splitlines()), public_names()

    assert not (gone := sorted(listed - found)), "\n".join(
        [f"These are gone or changed. Give each an upgrade step in CHANGELOG.md, then run: {REWRITE}", *gone]
    )
    assert not (new := sorted(found - listed)), "\n".join(
        [f"These are new. If they are meant to be public, run: {REWRITE}", *new]
    )


if __name__ == "__main__":
    SNAPSHOT.write_text("".join(f"{line}\n" for line in sorted(public_names())))
