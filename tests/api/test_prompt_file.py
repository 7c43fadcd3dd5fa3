import json

import pytest

from h3_kiln.api.fields import request_from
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


@pytest.mark.parametrize("name", ["p.jsonl", "P.JSON"])
@pytest.mark.parametrize(
    "text",
    [
        json.dumps(RECORDS),
        json.dumps(RECORDS, indent=2),
        json.dumps({"prompts": RECORDS}, indent=1),
        "\n".join(json.dumps(record, indent=2) for record in RECORDS),
        ",\n".join(JSONL) + ",",
        "# my list\n" + "\n".join(JSONL).replace('"prompt"', '"Prompt"'),
        "```json\n" + json.dumps(RECORDS, indent=2) + "\n```",
    ],
    ids=range(7),
)
def test_json_in_its_usual_forms(text, name):
    assert [line.fields for line in read(text, name)] == RECORDS


@pytest.mark.parametrize("text", [json.dumps(RECORDS, indent=2), "\n".join(JSONL)])
def test_standard_input_is_sniffed_and_a_text_file_never_is(text):
    assert [line.fields for line in read(text, "-")] == RECORDS
    warnings = []
    prompts = [line.fields["prompt"] for line in read(text, "p.txt", warn=warnings.append)]
    assert prompts == [line.strip() for line in text.split("\n")]
    assert "name it .jsonl" in warnings[0]


def test_a_prompt_that_looks_like_a_header_hides_no_line():
    lines = ["a cat", "bold, prompt, clean", "soft, warm, calm"]
    assert [line.fields["prompt"] for line in read("\n".join(lines))] == lines
    with pytest.raises(KilnError, match="Line 2 of standard input may be a prompt or a table's header"):
        read("\n".join(lines), "-")


def test_a_broken_array_is_refused_whole_with_its_place():
    with pytest.raises(KilnError, match="line 3"):
        read('[\n "a cat"\n "a dog"\n]', "p.json")


@pytest.mark.parametrize(
    ("rows", "expected"),
    [
        (['"a cat,1', "a dog,2", "", "an owl,3"], {2: "quote", 3: "in line 2", 5: "in line 2"}),
        (['"a cat,1', "a dog,2", '"an owl",3', "a fox,4"], {2: "quote", 3: "in line 2", 4: "in line 2", 5: "a fox"}),
        (['"a cat\nin two lines",1', '"a dog,2', "an owl,3"], {2: "a cat\nin two", 3: "quote", 4: "in line 3"}),
    ],
)
def test_each_row_that_an_open_quote_swallows_is_named(rows, expected):
    lines = read("\n".join(["prompt,seed", *rows]), "t.csv")
    assert [line.number for line in lines] == list(expected)
    assert all(expected[line.number] in (line.problem or line.fields["prompt"]) for line in lines)


def test_a_table_as_pandas_writes_it():
    first, second = read(",prompt,seed\n0,a cat,12.0\n1,a dog,\n", "t.csv")
    assert request_from(first.fields, pytest.fail).seed == 12
    assert second.fields == {"prompt": "a dog"}


@pytest.mark.parametrize("name", ["seed", "width", "n"])
def test_a_number_that_may_be_in_thousands_is_refused(name):
    (line,) = read(f"prompt;{name}\na cat;12.000", "t.csv")
    with pytest.raises(KilnError, match="12 or 12000"):
        request_from(line.fields, pytest.fail)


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
