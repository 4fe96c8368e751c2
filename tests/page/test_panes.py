"""Arguments and outputs, by their shape."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from store.render.panes import coloured, diff_rows, of_arguments, of_output
from tests.page.reading import plain

PATCH = "*** Begin Patch\n*** Update File: a.py\n@@ def f():\n keep\n-old\n+new\n*** End Patch"
UNIFIED = "diff --git a/a.py b/a.py\n--- a/a.py\n+++ b/a.py\n@@ -1,2 +1,2 @@\n keep\n-old\n+new\n"
EDITS = {
    "Claude Code": {"file_path": "a.py", "old_string": "keep\nold", "new_string": "keep\nnew", "replace_all": False},
    "a list of edits": {"file_path": "a.py", "edits": [{"old_string": "old", "new_string": "new"}]},
    "a list in camel case": {"path": "a.py", "edits": [{"oldText": "old", "newText": "new"}]},
    "a list in capitals": {"ReplacementChunks": [{"TargetContent": "old", "ReplacementContent": "new"}]},
    "the text editor": {"command": "str_replace", "path": "a.py", "old_str": "old", "new_str": "new"},
    "SWE-agent": {"search": "old", "replace": "new"},
    "a custom tool's patch": PATCH,
    "a patch as input": {"input": PATCH},
    "a patch as a word": {"command": ["apply_patch", PATCH]},
    "a patch in a script": {"command": ["bash", "-lc", f"apply_patch <<'EOF'\n{PATCH}\nEOF\n-not a removal"]},
    "an operation": {"operation": {"type": "update_file", "path": "a.py", "diff": "@@\n-old\n+new\n"}},
    "a unified diff": {"patch": UNIFIED},
    "Windows line ends": {"patch": UNIFIED.replace("\n", "\r\n")},
    "search blocks": {"diff": "<<<<<<< SEARCH\nkeep\nold\n=======\nkeep\nnew\n>>>>>>> REPLACE\n"},
    "JSON in a string": json.dumps({"old_string": "keep\nold", "new_string": "keep\nnew"}),
}


def changes(panes):
    rows = [row for pane in panes if pane.kind == "diff" for row in str(pane.html).split("\n")]
    return [plain(row) for row in rows if "<ins>" in row or "<del>" in row]


def shown(panes):
    return [(pane.label, plain(pane.html)) for pane in panes]


@pytest.mark.parametrize("shape", EDITS)
def test_an_edit_is_a_diff(shape):
    assert changes(of_arguments(EDITS[shape])) == ["-old", "+new"]


@pytest.mark.parametrize(
    "args",
    [
        {"file_path": "a.py", "content": "a\n  b\n"},
        {"command": "create", "path": "a.py", "file_text": "a\n  b"},
        {"command": "insert", "path": "a.py", "insert_line": 3, "new_str": "a\n  b"},
        {"replacement_text": "a\n  b", "start_line": 1, "end_line": 1},
        {"notebook_path": "a.ipynb", "new_source": "a\n  b"},
        {"file_path": "a.py", "old_string": "", "new_string": "a\n  b"},
        "*** Begin Patch\n*** Add File: a.py\n+a\n+  b\n*** End Patch",
    ],
)
def test_what_is_written_is_all_added(args):
    assert changes(of_arguments(args)) == ["+a", "+  b"]


@pytest.mark.parametrize(
    ("args", "expected"),
    [
        ({"old_path": "a", "new_path": "b"}, [("old_path", "a"), ("new_path", "b")]),
        ({"profile": "a", "text": "- b\n+ c"}, [("profile", "a"), ("text", "- b\n+ c")]),
        ({"command": ["bash", "-lc", "echo 'a'"]}, [("command: bash -lc", "echo 'a'")]),
        ({"path": "src", "text": "TODO"}, [("path", "src"), ("text", "TODO")]),
        ({"source": "a.py", "target_path": "b.py"}, [("source", "a.py"), ("target_path", "b.py")]),
        ({"command": ["rg", "a b"]}, [("command", "rg 'a b'")]),
        ({"action": {"commands": ["ls -l", "pwd"]}}, [("action.commands", "ls -l\npwd")]),
        ({"cells": [{"code": "a\nb"}]}, [("cells[0].code", "a\nb")]),
        (
            {"a": "", "b": None, "c": [1], "d": float("inf")},
            [("a", '""'), ("b", "null"), ("c", "[1]"), ("d", "Infinity")],
        ),
        ({"code": "print('\x1b[0m')"}, [("code", "print('␛[0m')")]),
        ('{"cut": "off\\n', [("", '{"cut": "off\\n')]),
        ({}, []),
    ],
)
def test_other_arguments_are_text(args, expected):
    assert shown(of_arguments(args)) == expected and changes(of_arguments(args)) == []


def test_the_other_arguments_of_an_edit_are_kept():
    assert shown(of_arguments(EDITS["Claude Code"]))[:2] == [("file_path", "a.py"), ("replace_all", "false")]


def test_an_output_in_a_wrapper_shows_its_lines():
    wrapped = {"output": "a\n\x1b[31mb", "metadata": {"exit_code": 1}}
    expected = [("output", "a\nb"), ("metadata", '{"exit_code":1}')]

    assert shown(of_output(wrapped)) == shown(of_output(json.dumps(wrapped))) == expected
    assert changes(of_output(UNIFIED)) == ["-old", "+new"]


@given(st.lists(st.sampled_from(["a", "b", " a", "<a> & b", "<a> & c", ""])), st.data())
def test_a_diff_holds_both_texts(old, data):
    new = data.draw(st.permutations([*old[1:], "<a> & d"]))
    rows = [plain(row)[:-1] for row in diff_rows(*("".join(line + "\n" for line in text) for text in (old, new)))]

    assert [row[1:] for row in rows if row[0] != "+"] == old and [row[1:] for row in rows if row[0] != "-"] == new


def test_a_huge_edit_is_not_matched_line_by_line():
    old, new = ("same\n" + "".join(f"{n % step}\n" for n in range(1, 20_000)) for step in (211, 223))

    assert "".join(dict.fromkeys(plain(row)[0] for row in diff_rows("x\n" + old, "x\n1" + new))) == " -+"


def test_a_change_of_line_endings_alone_is_named():
    assert "line endings" in diff_rows("a\r\n", "a\n")[-1]


json_values = st.recursive(
    st.none() | st.floats() | st.integers() | st.text("<>&\"'\n\r\x1b[]{}31m\0\ud83d") | st.sampled_from([PATCH, "-c"]),
    lambda inner: st.lists(inner) | st.dictionaries(st.sampled_from(["old", "new", "path", "text", "cmd", ""]), inner),
)


@given(json_values)
def test_any_value_shows_with_no_markup_of_its_own(value):
    for pane in [*of_arguments(value), *of_output(value)]:
        assert "\x1b" not in pane.html and str(pane.html).count("<") == str(pane.html).count(">")
        assert str(pane.html).count("<") == 2 * str(pane.html).count("</")
        assert not any("\ud800" <= character <= "\udfff" for character in pane.html)


@pytest.mark.parametrize(
    ("text", "html"),
    [
        ("\x1b[31ma\nb\x1b[0m c", '<span class="red">a</span>\n<span class="red">b</span> c'),
        ("\x1b[38;2;0;200;0ma", '<span class="green">a</span>'),
        ("\x1b[8;30;40mhidden", "hidden"),
        ("\x1b]0;title\x07\x1b]8;;javascript:x\x1b\\a\x1b]8;;\x1b\\\x1b(B\x1b[?25l", "a"),
        ("\x1b[m10%\r100%\r\nb\r\n", "10%\n100%\nb\n"),
        ("\x1b[" + "1" * 5000 + "ma", "a"),
        ("a\0\x07", "a␀␇"),
    ],
    ids=range(7),
)
def test_terminal_codes(text, html):
    assert coloured(text) == html
