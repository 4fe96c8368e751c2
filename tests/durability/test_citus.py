"""Collected only when STORE_TEST_CITUS_URL is set."""

import pytest
from sqlalchemy import make_url

from store import DatabaseError, Store
from tests.durability.test_owners import CONVERSATION, done
from tests.samples import task

pytestmark = pytest.mark.parametrize("backend", ["citus"], indirect=True)

_ACROSS_CONVERSATIONS = ("fork", "child", "children", "delete", "redact")
_NEED_A_MODEL_OR_A_BRANCH = ("send", "stream", "prepare", "compact", "switch")
ON_ONE_CONVERSATION = {
    name: use for name, use in CONVERSATION.items() if name not in (*_ACROSS_CONVERSATIONS, *_NEED_A_MODEL_OR_A_BRANCH)
}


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
        with pytest.raises(DatabaseError, match="multi-task"):
            routed.conversations()


def test_distributing_again_changes_nothing(db):
    db.conversation("c").append(task(2))
    db.distribute()

    assert db.conversation("c").messages() == task(2)
