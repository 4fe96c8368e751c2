"""The data exports of ChatGPT and Claude.ai."""

import pytest

from store import FileData
from tests.transfer.samples import SAMPLES, at, branches, outputs, statuses, told
from tests.transfer.samples import chatgpt_node as node

CHATGPT = SAMPLES["chatgpt"]


def chatgpt(current, **nodes):
    return CHATGPT | {"current_node": current, "mapping": CHATGPT["mapping"] | nodes}


@pytest.mark.parametrize(("current", "last"), [("4", "In Oslo."), ("edit", "Hatten?"), (None, "Hatten?")])
def test_chatgpts_edits_are_branches(files, current, last):
    found = files.one(chatgpt(current, edit=node("0", "user", "Hatten?", time=9)))

    assert ([path[0] for path in branches(found)], told(found)[-1]) == (["Väskan?", "Hatten?"], last)
    assert (found.id, found.title) == ("s1", "Lost bag")


def test_the_results_of_one_call_become_one_output(files):
    quote = {"content_type": "tether_quote", "title": "Bags", "url": "https://example.com", "text": "All in Oslo"}
    nodes = {"more": node("3", "tool", quote), "4": node("more", "assistant", "In Oslo.")}

    assert [one.output for one in outputs(files.one(chatgpt("4", **nodes)))] == [
        "Oslo\n\nBags\nhttps://example.com\nAll in Oslo"
    ]


def test_a_failure_on_a_branch_stays_on_it(files):
    failure = node("2", "tool", {"content_type": "execution_output", "text": "Traceback"})

    with files.imported(chatgpt("4", bad=failure)) as chat:
        assert statuses(chat) == {"m1p0": "ok"}
        [other] = [entry for entry in chat.branches(2) if entry.id != chat.entry(2).id]
        chat.switch(other.id)
        assert statuses(chat) == {"m1p0": "error"}


def test_chatgpts_other_kinds_of_content_are_kept_or_counted(files):
    image = {"content_type": "image_asset_pointer", "asset_pointer": "sediment://file_1"}
    spoken = {"content_type": "audio_transcription", "text": "This one"}
    nodes = {
        "a": node("4", "system", ""),
        "b": node("a", "user", {"content_type": "user_editable_context", "user_instructions": "Be brief."}),
        "c": node("b", "user", {"content_type": "multimodal_text", "parts": [image, spoken]}),
        "d": node("c", "tool", "The file is loaded."),
        "e": node("d", "assistant", {"content_type": "thoughts", "thoughts": [{"summary": "Look", "content": "Red."}]}),
        "f": node("e", "assistant", {"content_type": "reasoning_recap", "content": "Thought for 2s"}),
        "g": node("f", "assistant", "Red."),
    }

    found = files.one(chatgpt("g", **nodes))

    assert [one.role for one in found.messages()[4:]] == ["system", "user", "tool", "assistant", "assistant"]
    assert found.messages()[5].content[0] == FileData("sediment://file_1", "image/*")
    assert told(found)[-2] == "Look\n\nRed."
    assert found.passed_over == {"empty messages": 1, "messages of type reasoning_recap": 1}


def test_a_circle_of_parents_is_refused(files):
    assert "circle" in files.refusal(chatgpt("4", a=node("b", "user", "A"), b=node("a", "user", "B"))).reason


def said(uuid, parent, sender, text, second, **keys):
    return {
        "uuid": uuid,
        "parent_message_uuid": parent,
        "sender": sender,
        "text": text,
        "created_at": at(second),
    } | keys


@pytest.mark.parametrize(("current", "last"), [(None, "Thanks"), ("3", "Hatten?")])
def test_claude_ais_edits_are_branches(files, current, last):
    root = "00000000-0000-4000-8000-000000000000"
    messages = [said("1", root, "human", "Väskan?", 1), said("2", "1", "assistant", "In Oslo.", 2)]
    messages += [said("3", root, "human", "Hatten?", 3), said("4", "2", "human", "Thanks", 4)]

    found = files.one({"uuid": "s1", "chat_messages": messages, "current_leaf_message_uuid": current})

    assert (branches(found), told(found)[-1]) == ([["Väskan?", "In Oslo.", "Thanks"], ["Hatten?"]], last)


def test_claude_ai_keeps_attachments_thinking_and_failures(files):
    attached = said("1", None, "human", "Read", 1, attachments=[{"file_name": "tag.txt", "extracted_content": "OSL"}])
    blocks = [{"type": "thinking", "thinking": "Hm."}, {"type": "tool_use", "id": "a", "name": "find", "input": {}}]
    blocks += [{"type": "tool_result", "tool_use_id": "a", "content": [], "is_error": True}, {"type": "token_budget"}]

    found = files.one({"chat_messages": [attached, said("2", "1", "assistant", "", 2, content=blocks)]})

    first = found.messages()[0]
    assert (first.content[0].data, first.metadata["attachments"]) == (b"OSL", [{"file_name": "tag.txt"}])
    assert (found.messages()[1].thoughts(), outputs(found)[0].is_error) == ("Hm.", True)
    assert found.passed_over == {"blocks of type token_budget": 1}
