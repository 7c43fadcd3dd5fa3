"""Reading weights out of a prompt."""

import random
import time

import pytest

from h3_kiln.engine.text.weights import doubts, parse_weights
from h3_kiln.errors import KilnError


@pytest.mark.parametrize(
    ("prompt", "text", "phrases"),
    [
        ("a (red hat:1.4), (blurry:-1)", "a red hat, blurry", {"red hat": 1.4, "blurry": -1}),
        ("( red hat : 1.4 ) on", " red hat on", {"red hat": 1.4}),
        ("(a:.5)(b:2)(c:+1.)(d:−1)(e: -1)", "abcde", {"a": 0.5, "b": 2, "c": 1, "d": -1, "e": -1}),
        ("(a (small) dog:1.2)", "a (small) dog", {"a (small) dog": 1.2}),
        ("(with a (hat:1.2) on)", "(with a hat on)", {"hat": 1.2}),
        (r"(a \(b\):2) \(c:1.5\)", "a (b) (c:1.5)", {"a (b)": 2}),
        ("(<Picture 1>:1.3)", "<Picture 1>", {"<Picture 1>": 1.3}),
        ("(at 10:30:1.5) (route 66 :1.2) (747:-1)", "(at 10:30:1.5) route 66 747", {"route 66": 1.2, "747": -1}),
        ("(赤い帽子:1.4) 🙂 (x\ny:0)", "赤い帽子 🙂 x\ny", {"赤い帽子": 1.4, "x\ny": 0}),
        ("sad :( (hat:2)", "sad :( hat", {"hat": 2}),
    ],
)
def test_weights_are_taken_out(prompt, text, phrases):
    parsed = parse_weights(prompt)
    assert parsed.text == text
    assert {text[phrase.start : phrase.stop]: phrase.weight for phrase in parsed.phrases} == phrases


@pytest.mark.parametrize(
    "prompt",
    [
        "(at 10:30)",
        "(16:9)",
        "(2.39:1)",
        "(age: 25)",
        "(price: 3.50)",
        "(v:1.4.2)",
        "a) b) (c",
        ":)",
        "<Picture 1>",
        "",
    ],
)
def test_other_brackets_stay_text(prompt):
    parsed = parse_weights(prompt)
    assert (parsed.text, parsed.phrases, doubts(parsed)) == (prompt, (), [])


@pytest.mark.parametrize(
    "prompt", ["\uff08hat\uff1a1.4\uff09", "(hat\uff1a1.4)", "(hat:1.4\uff09", "(hat: 2)", "(hat:\u20131)", "(R2D2:2)"]
)
def test_what_is_nearly_a_weight_is_never_passed_over_in_silence(prompt):
    try:
        said = doubts(parse_weights(f"a {prompt}"))[0]
    except KilnError as error:
        said = str(error)
    assert prompt in said


def test_a_ratio_that_could_be_a_weight_stays_text_and_says_how_to_make_it_one():
    parsed = parse_weights("(route 66:1.4)")
    assert not parsed.phrases
    assert "put a space before the colon" in doubts(parsed)[0]


@pytest.mark.parametrize(
    ("prompt", "says"),
    [
        ("a ((red:1.2) hat:1.3)", "character 4 .* inside another"),
        ("a (red hat:1.4", "character 3 .* not closed"),
        ("a (red hat:1.4, (blue:2) sky", "character 3 .* not closed"),
        ("a red hat:1.4) on", "character 10 .* no opening bracket"),
        ("a (red hat:14)", "character 3 .* is 14. Use -5 to 5"),
        ("(hat:1e999)", "is inf"),
        ("(hat:1,4)", "has a comma"),
        ("a ( :1.4)", "has no phrase"),
    ],
)
def test_a_bad_weight_is_refused_with_its_place(prompt, says):
    with pytest.raises(KilnError, match=says):
        parse_weights(prompt)


def test_a_token_that_touches_a_phrase_has_its_weight():
    parsed = parse_weights("a (red hat:2), (on:-1)e")
    assert parsed.token_weights([(0, 1), (1, 5), (5, 9), (9, 10), (10, 14)]) == [1, 2, 2, 1, -1]


def test_any_text_is_read_or_refused():
    chance = random.Random(0)
    pieces = ["(", ")", "\\", ":", "1", ".5", "-", " ", "hat", ",", ":1.2)", "e9"]
    read = 0
    for _ in range(5000):
        prompt = "".join(chance.choices(pieces, k=chance.randrange(12)))
        try:
            parsed = parse_weights(prompt)
        except KilnError:
            continue
        read += len(parsed.phrases)
        assert parsed.text.count("hat") == prompt.count("hat")
        assert all(parsed.text[phrase.start : phrase.stop] == phrase.text for phrase in parsed.phrases)
    assert read > 50


@pytest.mark.parametrize("piece", ["(", ")", "(a:1.2)", " )", "(1:"])
def test_time_is_linear(piece):
    def seconds(count):
        started = time.process_time()
        doubts(parse_weights(piece * count))
        return time.process_time() - started

    assert seconds(50_000) < 40 * max(seconds(5_000), 0.002)
