import json

import pytest

from h3_kiln.api.lists.prompt_file import read_prompts
from h3_kiln.errors import KilnError

PROMPTS = ["a café, “open”", "#1 dad", "{red|blue} 0012", "猫\u2028犬", '{"scene": "a kiln"}', "null"]
RECORDS = [{"prompt": prompt, "seed": n} for n, prompt in enumerate(PROMPTS)]
JSONL = [json.dumps(record, ensure_ascii=False) for record in RECORDS]


def read(data, name="p.txt", encoding=None, warn=pytest.fail):
    return list(read_prompts(data.encode() if isinstance(data, str) else data, name, encoding, warn))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r", "\r\r\n", " \t\n\n", "\n\ufeff"])
def test_encodings_and_line_ends(encoding, ending):
    warnings = []
    assert [
        line.fields["prompt"] for line in read(ending.join(PROMPTS).encode(encoding), warn=warnings.append)
    ] == PROMPTS
    assert [
        line.fields for line in read(ending.join(JSONL).encode(encoding), "p.jsonl", warn=warnings.append)
    ] == RECORDS
    assert bool(warnings) == encoding.endswith(("le", "be"))  # without a byte order mark, it is a guess


@pytest.mark.parametrize("name", ["p.jsonl", "p.txt", "-"])
@pytest.mark.parametrize(
    "text",
    [
        json.dumps(RECORDS),
        json.dumps(RECORDS, indent=2),
        json.dumps({"prompts": RECORDS}, indent=1),
        "\n".join(json.dumps(record, indent=2) for record in RECORDS),
        ",\n".join(JSONL) + ",",
        "# my list\n" + "\n".join(JSONL).replace('"prompt"', '"Prompt"'),
        "```jsonl\n" + "\n".join(line[:-1] + ", }" for line in JSONL) + "\n```",
    ],
    ids=range(7),
)
def test_json_in_its_usual_forms(text, name):
    assert [line.fields for line in read(text, name)] == RECORDS


@pytest.mark.parametrize(
    "bad",
    ['{"prompt": "cut', "{", "words", "7", '{"prompt": "a", "prompt": "b"}', "[" * 9999, "{'prompt': 'a'}"],
    ids=range(7),
)
def test_a_bad_line_costs_only_itself(bad):
    lines = read("\n".join([JSONL[0], "", bad, JSONL[1]]), "p.jsonl")
    assert [(line.number, bool(line.problem)) for line in lines] == [(1, False), (3, True), (4, False)]


def test_western_windows_text_is_read_with_a_warning():
    warnings = []
    assert read(PROMPTS[0].encode("cp1252"), warn=warnings.append)[0].fields == {"prompt": PROMPTS[0]}
    assert "café" in warnings[0]


@pytest.mark.parametrize(
    ("text", "encoding"), [("橘色的猫 on a mat", "gbk"), ("рыжий кот", "cp1251"), ("猫の絵", "shift_jis")]
)
def test_other_code_pages_are_never_guessed_in_silence(text, encoding):
    said = []
    try:
        read(f"a cat\n{text}".encode(encoding), warn=said.append)
    except KilnError as error:
        said.append(str(error))
    assert "--encoding" in said[0]
    assert read(text.encode(encoding), encoding=encoding)[0].fields == {"prompt": text}


@pytest.mark.parametrize(
    ("data", "name", "reason"),
    [
        (" \n", "p.txt", "no prompts"),
        ("{\\rtf1 a cat}", "p.txt", "plain .txt"),
        ("prompt,seed", "p.CSV", "holds no prompts"),
    ],
)
def test_other_files_are_refused(data, name, reason):
    with pytest.raises(KilnError, match=reason):
        read(data, name)
