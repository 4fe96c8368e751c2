import json

from store.files.reading import read_file


def test_an_output_that_begins_with_error_fails_its_own_call(tmp_path):
    calls = [{"id": id, "type": "function", "function": {"name": "find", "arguments": "{}"}} for id in "ab"]
    outputs = [{"role": "tool", "tool_call_id": id, "content": text} for id, text in (("b", "Error: no"), ("a", "Yes"))]
    (tmp_path / "run.json").write_text(json.dumps([{"role": "assistant", "tool_calls": calls}, *outputs]))

    [run] = read_file(tmp_path / "run.json")

    assert [node.statuses for node in run.nodes] == [{}, {"m0p1": "error"}, {}]
