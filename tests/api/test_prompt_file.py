import json
import textwrap

import pytest

from h3_kiln.api.fields import check_alone, request_from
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
        "\n".join(textwrap.indent(json.dumps(record, indent=2), "  ") for record in RECORDS),
        "\n".join(json.dumps(record, indent=0) for record in RECORDS),
        ",\n".join(JSONL) + ",",
        "# my list\n" + "\n".join(JSONL).replace('"prompt"', '"Prompt"'),
        "```json\n" + json.dumps(RECORDS, indent=2) + "\n```",
    ],
    ids=range(9),
)
def test_json_in_its_usual_forms(text, name):
    assert [line.fields for line in read(text, name)] == RECORDS


@pytest.mark.parametrize("text", [json.dumps(RECORDS, indent=2), "\n".join(JSONL), "# mine\n" + "\n".join(JSONL)])
@pytest.mark.parametrize("name", ["-", "/dev/fd/63"])
def test_a_source_with_no_suffix_is_sniffed(text, name):
    assert [line.fields for line in read(text, name)] == RECORDS


@pytest.mark.parametrize("text", ["\n".join(JSONL), "SKU\tPrompt\n1\ta cat", "prompt,seed\na cat\na dog,2"])
@pytest.mark.parametrize(("title", "name"), [("", "p.txt"), ("My list\n", "p.txt"), ("My list\n", "-")])
def test_json_or_a_table_never_becomes_prompts(text, title, name):
    with pytest.raises(KilnError, match=r"\.jsonl or \.csv"):
        read(title + text, name)


@pytest.mark.parametrize(
    "text",
    [
        "Prompt\nprompt,seed\na cat,1\na dog,2",
        "prompt,seed\na cat,1\n\ufeffPrompt,Seed\na dog,2\n\x1a",
        "|prompt|seed|\n|---|:-:|\n|a cat|1|\n|a dog|2|",
    ],
)
def test_titles_rules_and_a_second_header_are_no_prompts(text):
    expected = [{"prompt": "a cat", "seed": "1"}, {"prompt": "a dog", "seed": "2"}]
    assert [line.fields for line in read(text, "t.csv")] == expected


def test_a_cell_keeps_its_own_line_ends():
    """A released list's file names depend on them."""
    assert read('prompt,seed\r\n"a red\r\ncircle",1\r\n', "t.csv")[0].fields["prompt"] == "a red\r\ncircle"


def test_a_short_file_is_not_taken_for_utf_16():
    assert read("ÀÉÎÕÜ\r\n")[0].fields == {"prompt": "ÀÉÎÕÜ"}
    assert read("a café\r\n".encode("cp1252"), warn=print)[0].fields == {"prompt": "a café"}


def test_one_side_is_enough_for_an_edit_and_steps_must_agree_with_sigmas():
    assert check_alone({"width": 128}, may_edit=True).follows_picture
    with pytest.raises(KilnError, match="sigmas make 2 steps"):
        request_from({"prompt": "a", "steps": 4, "sigmas": "1,0.5,0"}, pytest.fail)


def test_a_prompt_that_looks_like_a_header_hides_no_line():
    lines = ["a cat", "bold, prompt, clean", "soft, warm, calm"]
    assert [line.fields["prompt"] for line in read("\n".join(lines))] == lines
    with pytest.raises(KilnError, match="Standard input may hold prompts, or JSON or a table"):
        read("\n".join(lines), "-")


def test_a_broken_array_is_refused_whole_with_its_place():
    with pytest.raises(KilnError, match="line 3"):
        read('[\n "a cat"\n "a dog"\n]', "p.json")


@pytest.mark.parametrize(
    ("rows", "expected"),
    [
        (['"a cat,1', "a dog,2", "", "an owl,3"], {2: "quote", 3: "in line 2", 5: "in line 2"}),
        (['"a cat,1', "a dog,2", '"an owl",3', "a fox,4"], {2: "quote", 3: "in line 2", 4: "in line 2", 5: "in line"}),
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
