"""Every field of a message and of a part survives the database. A new field is covered without an edit here."""

import typing

import msgspec
import pytest

from store import Message, Part, Usage, fit, formats

_BY_NAME = {"remote_id": "2vxsx-fae", "recipients": ["aaaaa-aa"], "content": "Hello"}
_BY_TYPE = {str: "text", int: 7, bool: True, bytes: b"\0\xff", dict: {"k": [1]}, typing.Any: {"k": [1]}}


def filled(kind):
    """An instance with no field at its default."""
    values = {}
    for field in msgspec.structs.fields(kind):
        held = typing.get_args(field.type)[0] if type(None) in typing.get_args(field.type) else field.type
        held = typing.get_origin(held) or held
        value = _BY_NAME.get(field.name) or (filled(Usage) if held is Usage else _BY_TYPE[held])
        values[field.name] = not field.default if held is bool else value
    return kind(**values)


MESSAGES = [filled(Message), *(Message("user", [filled(kind)]) for kind in typing.get_args(Part))]


def test_every_field_survives_an_append_a_fork_and_the_anda_format(chat):
    chat.append(MESSAGES)

    assert chat.messages() == [entry.message for entry in chat.entries()] == MESSAGES
    assert chat.fork(chat.id + " again").messages() == MESSAGES
    assert formats.read("anda", formats.write("anda", MESSAGES)) == MESSAGES


def test_every_field_reaches_a_window_on_both_paths(chat):
    message = msgspec.structs.replace(filled(Message), role="user")
    chat.append(message)

    assert chat.window(None).messages == fit([message], None).messages == [message]


@pytest.mark.parametrize("field", Message.__struct_fields__)
def test_every_field_of_a_message_is_checked(chat, field):
    with pytest.raises(ValueError, match=field):
        chat.append(msgspec.structs.replace(filled(Message), **{field: object()}))
