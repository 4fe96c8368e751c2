"""Collected only when STORE_TEST_CITUS_URL is set."""

import pytest
from sqlalchemy import make_url

from harness.scripted import response
from store import DatabaseError, Policy, Store, ToolCall
from tests.durability.test_owners import CONVERSATION, done
from tests.samples import task, user

pytestmark = pytest.mark.parametrize("backend", ["citus"], indirect=True)

_ACROSS_CONVERSATIONS = (
    "fork",
    "child",
    "children",
    "delete",
    "redact",
    "preview_redact",
    "overview",
    "answer_recall",
    "info",
)
_NEED_MORE = ("send", "stream", "prepare", "compact", "switch", "claim", "release", "decide")
ON_ONE_CONVERSATION = {
    name: use for name, use in CONVERSATION.items() if name not in (*_ACROSS_CONVERSATIONS, *_NEED_MORE)
}


def pay(): ...


def test_every_use_of_a_conversation_goes_to_one_shard(db, target):
    url = make_url(target)
    # Citus raises while it plans. PostgreSQL also makes a trial plan without the values, which Citus never lets it use.
    options = " -ccitus.multi_task_query_log_level=error -cplan_cache_mode=force_custom_plan"
    strict = url.update_query_dict({"options": url.query["options"] + options})
    with Store(strict) as routed:
        for name, use in ON_ONE_CONVERSATION.items():
            chat = routed.conversation(name, owner="ann")
            for messages in (task(40), task(1)[:2], task(1)[2:]):
                chat.append(messages, key=str(len(messages)))
            done(use(chat))
        chat, policy = routed.conversation("agent", owner="ann"), Policy(900, "anthropic", tools=[pay], ask={"pay"})
        chat.append(user())
        chat.send(policy, lambda **request: response("anthropic", ToolCall("pay", {}, "p")))
        chat.decide(chat.tool_call("p"), True)
        assert chat.run_tools(policy) == "ready"
        with pytest.raises(DatabaseError, match="multi-task"):
            routed.conversations()


def test_distributing_again_changes_nothing(db):
    db.conversation("c").append(task(2))
    db.distribute()

    assert db.conversation("c").messages() == task(2)
