"""``redact``, and branches in ``show``."""

from tests.samples import says, user


def test_redact_says_what_would_go_without_showing_it_and_asks(db, cli):
    chat = db.conversation("c")
    chat.append([user("key-123"), says("key-123 and key-45")])
    chat.append(says(), at=1, keep=True)

    refused = cli.run("redact", "c", "key-123", input="n\n")
    assert refused.exit_code == 1 and "2 places of 'c': 1 in messages, 1 in branches" in refused.stdout
    assert "key-123" not in refused.output and chat.messages()[0] == user("key-123")
    assert "Redacted 2 places." in cli("redact", "c", input="key-123\ny\n")
    assert cli.json("redact", "c", "--regex", r"key-\d+", "--replacement", "?", "--yes") == {"redacted": 1}
    assert chat.branches(1)[0].message.text() == "[redacted] and ?"
    assert "mistake" in cli.error("redact", "c", "--regex", "(")
    assert "empty" in cli.error("redact", "c", "")


def test_show_marks_a_message_that_has_alternatives(db, cli):
    chat = db.conversation("c")
    chat.append([user(), says()])
    for id in "ab":
        chat.append(says(id=id), at=1, keep=True)
    chat.switch("a")

    assert cli("show", "c").count("branch") == cli("show", "c").count("branch 2 of 3") == 1
    assert [entry["branches"] for entry in cli.json("show", "c")] == [1, 3]
