"""Any column name survives params.yaml, whoever reads or rewrites it."""

import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from svmflow.config import flatten_params, load_config
from svmflow.project.template import replace_params
from svmflow.utils.yaml_text import copy_values, parse_yaml, set_values

NAMES = [
    *("Do you cycle?", "Time (h:m)", "a: b", "# of kids", "a #b", "it's", '"x"', "a,b", "[kg]"),
    *("${price}", "${", "\\${a}", "$\\{a}", "${oc.env:HOME}", "???", "\\???", "?\\??", "{a}"),
    *("007", "1e5", "1.10", "0o7", "1_000", ".inf", "2020-01-01", "12:30", "no", "null", "~"),
    *("=", "<<", "*a", "&a", "!a", "- a", "%", "@a", "? a", "|", " a ", "a\nb", "a\tb", "a\\"),
    *("é😀\x85\u2028\x1b", "a long question, " * 12 + "isn't it?"),
]


@pytest.mark.slow
def test_names_survive_dvc_experiments(project):
    pipeline = "stages:\n  one:\n    cmd: echo ${sigma}\n    params: [data.drop, data.target]\n"
    (project / "dvc.yaml").write_text(pipeline)
    project.set({"data.drop": NAMES, "data.target": "${y} #1?", "split.group": "1.10"})
    project.run("git", "init")
    project.commit()
    for sigma in 2, 3:  # Each run rewrites params.yaml.
        project.run("dvc", "exp", "run", "-S", f"sigma={sigma}")
    config = load_config(project / "params.yaml")
    assert (config.sigma, config.data.drop) == (3, NAMES)
    assert (config.data.target, config.split.group) == ("${y} #1?", "1.10")
    assert project.run_repro() == set()


@given(st.lists(st.text("$\\{?a") | st.text()))
def test_strings_round_trip(names):
    text = set_values("a:\n  b:\n  - old\n  # Kept.\n  c: 1  # Kept too.\n", {"a.b": names})
    assert parse_yaml(text, "params.yaml") == {"a": {"b": names, "c": "1"}}
    assert text.endswith("]\n  # Kept.\n  c: 1  # Kept too.\n")


def test_edits_preserve_comments_and_spelling():
    text = "a: 1.0    # A.\nb: &x 2\ns:\n  c: *x\nt: {d: 4}\n"
    assert replace_params(text, {"a": 1.0}) == text
    assert replace_params(text, {"a": 25, "s.c": None, "s.e": "on", "t.d": 5}) == (
        'a: 25     # A.\nb: &x 2\ns:\n  c: none\n  e: "on"\nt: {d: 5}\n'
    )
    assert copy_values(text, "a: '007'\n", ["a"]).startswith("a: '007'  # A.\n")


@given(
    st.sampled_from(
        [
            "a: 1  # Kept.\ns:\n  b: [x, y]\n  c:\n    - z\n",
            "---\r\n'a': \"1\"\r\n\r\n# Kept.\r\ns:\r\n    b:\r\n    c: >\r\n      folded\r\n",
            "s:\n  c: &x 1\n  b: *x  # Kept.\na: two\n  lines",
        ]
    ),
    st.dictionaries(
        st.sampled_from(["a", "new", "s.b", "s.c", "s.new"]),
        st.text() | st.lists(st.text(), max_size=3),
    ),
)
def test_edits_change_only_their_keys(text, values):
    assume("s.c" not in values or "&x" not in text)  # An alias needs its anchor.
    edited = set_values(text, values)
    before, after = (flatten_params(parse_yaml(each, "params.yaml")) for each in (text, edited))
    assert after == before | values
    assert "# Kept." in edited
