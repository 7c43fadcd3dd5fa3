"""What each release offered keeps working. The files in tests/frozen came from those releases, and are never edited."""

import inspect
import json
import shlex
import shutil

import pytest
import reference
from api_tools import command, opened
from install import ROOT
from shrunk import PHOTO_SIZE, shrink

from h3_kiln import Kiln
from h3_kiln.api import cli, fields
from h3_kiln.pipeline.request import Request

FROZEN = ROOT / "tests/frozen"
RELEASES = ["0.1", "0.2"]


def frozen(name):
    return json.loads((FROZEN / name).read_text("utf-8"))


@pytest.mark.parametrize("release", RELEASES)
def test_the_flags(release):
    commands = cli.build_parser(cli.COMMANDS)._subparsers._group_actions[0].choices
    for old in frozen(f"{release}/flags.json"):
        actions = commands[old["command"]]._actions
        (action,) = [each for each in actions if set(old["flags"]) <= set(each.option_strings or [each.dest])]
        assert action.nargs == old["nargs"], old
        assert json.loads(json.dumps(action.default, default=str)) == old["default"], old
        assert action.choices is None or set(old["choices"]) <= set(action.choices), old


@pytest.mark.parametrize("release", RELEASES)
def test_the_classes_arguments(release):
    for old in frozen(f"{release}/class.json"):
        parameters = inspect.signature(getattr(Kiln, old["method"])).parameters
        if now := parameters.get(old["name"]):
            assert now.kind.name == old["kind"]
            assert (None if now.default is now.empty else repr(now.default)) == old["default"]
        else:  # one of generate's settings, where None is the same as absent
            assert (old["method"], old["kind"]) == ("generate", "KEYWORD_ONLY")
            assert old["default"] in ("None", repr(Request.described()[old["name"]]["default"]))


def test_a_half_finished_list_of_0_1_carries_on_and_its_pictures_say_the_same(tmp_path, capsys):
    made = frozen("0.1/list/made.json")
    for name in made["names"][:-1]:
        shutil.copy(FROZEN / "0.1/list/a.png", tmp_path / name)
    flags = ["-f", FROZEN / "0.1/list/list.jsonl", *made["flags"], "--device", "cpu", "-o", tmp_path]
    assert command("generate", *flags) == 0
    assert "1 made, 5 already" in capsys.readouterr().err
    assert sorted(path.name for path in tmp_path.iterdir()) == made["names"]

    then = made["last"]["h3-kiln"]
    now = json.loads(opened((tmp_path / made["names"][-1]).read_bytes()).info["h3-kiln"])
    # The seed is drawn anew, and a precision of auto is now recorded as the one that ran.
    assert {name for name in then if now[name] != then[name]} == {"seed", "precision", "encoder_precision"}
    assert (now["precision"], now["encoder_precision"]) == ("bf16", "nf4")


@pytest.fixture
def lists(tmp_path, monkeypatch):
    """A copy of the folder in which release 0.2 ran four lists."""
    monkeypatch.chdir(shutil.copytree(FROZEN / "0.2/list", tmp_path / "list"))
    return tmp_path / "list"


@pytest.mark.parametrize(("folder", "flags"), frozen("0.2/list/commands.json").items())
def test_a_list_of_0_2_is_done_and_a_missing_picture_gets_its_old_name(lists, folder, flags, capsys):
    def pictures():
        return {path: path.read_bytes() for path in sorted((lists / folder).rglob("*.*"))}

    before = pictures()
    max(before).unlink()
    assert command("generate", *flags, "--device", "cpu", "-o", folder) == 0
    assert f"1 made, {len(before) - 1} already" in capsys.readouterr().err
    assert list(pictures()) == list(before)
    assert list(pictures().values())[:-1] == list(before.values())[:-1]


def test_the_records_of_0_2_open_whole(lists, capsys):
    for name, record in frozen("0.2/list/records.json").items():
        assert command("info", "--json", name) == 0
        assert json.loads(capsys.readouterr().out) == record
        assert command("info", name) == 0
        said = capsys.readouterr().out
        assert "Missing" not in said

        args = cli.build_parser(["generate"]).parse_args(shlex.split(said.splitlines()[-1])[1:])
        given = {name: getattr(args, name) for name in fields.FIELDS}
        again = fields.request_from(given, pytest.fail, images=args.image, start=args.start, mask=args.mask)
        settings = fields.among(record, fields.SETTINGS)
        assert (again.prompt, fields.among(again.settings, settings)) == (record["prompt"], settings)
        assert [path.name for path in again.images] == record["images"]


def test_the_nodes_of_0_2_have_only_grown(comfy):
    then = frozen("0.2/nodes.json")
    now = {name: reference.record(node) for name, node in comfy.get("/object_info").items() if name in then}
    assert reference.breaks(then, now) == []


# One for each way of working that release 0.1 did not have. tests/nodes/test_frozen.py runs 0.1's.
@pytest.mark.parametrize(
    ("name", "size"),
    [
        ("edit_a_folder", PHOTO_SIZE),
        ("fast_draft", (256, 256)),
        ("inpaint", PHOTO_SIZE),
        ("ksampler", (256, 256)),
        ("outpaint", (290, 150)),
        ("upscale_and_refine", (452, 300)),
    ],
)
def test_a_template_of_0_2_runs_on_the_miniature(comfy, name, size):
    result = comfy.run(shrink(frozen(f"0.2/templates/api/{name}.json"), comfy))
    assert result.error is None
    assert [image.size for image in result.images] == [size]
