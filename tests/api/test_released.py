"""What release 0.1 offered keeps working. The files in tests/frozen/0.1 came from it, and are never edited."""

import inspect
import json
import shutil

import pytest
from api_tools import command, opened
from install import ROOT

from h3_kiln import Kiln
from h3_kiln.api import cli, fields
from h3_kiln.pipeline.request import Request

FROZEN = ROOT / "tests/frozen/0.1"


def frozen(name):
    return json.loads((FROZEN / name).read_text("utf-8"))


def actions():
    commands = cli.build_parser(cli.COMMANDS)._subparsers._group_actions[0].choices
    found = ((name, action) for name, parser in commands.items() for action in parser._actions)
    return {(name, flag): action for name, action in found for flag in action.option_strings or [action.dest]}


def test_the_flags():
    now = actions()
    for old in frozen("flags.json"):
        (action,) = {now[old["command"], flag] for flag in old["flags"]}
        assert (action.nargs, json.loads(json.dumps(action.default, default=str))) == (old["nargs"], old["default"]), (
            old
        )
        assert action.choices is None or set(old["choices"]) <= set(action.choices), old


def test_the_classes_arguments():
    for old in frozen("class.json"):
        now = inspect.signature(getattr(Kiln, old["method"])).parameters[old["name"]]
        assert (now.kind.name, None if now.default is now.empty else repr(now.default)) == (old["kind"], old["default"])


def test_a_half_finished_list_carries_on_and_its_pictures_say_the_same(tmp_path, capsys):
    made, folder = frozen("list/made.json"), tmp_path / "out"
    folder.mkdir()
    for name in made["names"][:-1]:
        shutil.copy(FROZEN / "list/a.png", folder / name)
    assert command("generate", "-f", FROZEN / "list/list.jsonl", *made["flags"], "--device", "cpu", "-o", folder) == 0
    assert "1 made, 5 already" in capsys.readouterr().err
    assert sorted(path.name for path in folder.iterdir()) == made["names"]
    info = opened((folder / made["names"][-1]).read_bytes()).info
    settings, graph = json.loads(info["h3-kiln"]), json.loads(info["prompt"])
    assert (made["last"]["h3-kiln"] | {"seed": settings["seed"]}).items() <= settings.items()
    made["last"]["prompt"]["sampler"]["inputs"]["seed"] = settings["seed"]
    made["last"]["prompt"]["save"]["class_type"] = "H3KilnSave"
    assert graph == made["last"]["prompt"]


@pytest.mark.parametrize("name", Request.described())
def test_each_setting_reaches_every_door(name):
    name = {"batch_size": "n"}.get(name, name)
    assert name in fields.FIELDS
    assert name in {action.dest for (command, _), action in actions().items() if command == "generate"}
