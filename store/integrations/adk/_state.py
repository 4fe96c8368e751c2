"""ADK's names and its three scopes of state, as the store keeps them."""

import hashlib
from typing import Any, NamedTuple
from urllib.parse import quote

from google.adk.events import EventActions
from google.adk.sessions import State

from store import AsyncStore
from store.integrations.adk._events import as_json

SESSION = "adk"
"""The namespace in a conversation's state. It has the session's record, and a slot for each key that has changed."""
RECORD = "session"
_LONGEST = 80


def short(name: str) -> str:
    """A name with no slash, of which three fit in an id. Different names give different results."""
    quoted = quote(name, safe="@:", errors="surrogatepass")
    if len(quoted) <= _LONGEST:
        return quoted
    return f"{quoted[: _LONGEST - 33]}#{hashlib.sha256(quoted.encode()).hexdigest()[:32]}"


class Delta(NamedTuple):
    """Values by scope, as JSON and without their prefixes. Temporary ones are in no scope."""

    session: dict[str, Any]
    user: dict[str, Any]
    app: dict[str, Any]

    @classmethod
    def of(cls, values: dict[str, Any]) -> "Delta":
        lasting = {key: value for key, value in values.items() if not key.startswith(State.TEMP_PREFIX)}
        delta = cls({}, {}, {})
        for key, value in as_json(EventActions(state_delta=lasting))["stateDelta"].items() if lasting else ():
            if key.startswith(State.APP_PREFIX):
                delta.app[key.removeprefix(State.APP_PREFIX)] = value
            elif key.startswith(State.USER_PREFIX):
                delta.user[key.removeprefix(State.USER_PREFIX)] = value
            else:
                delta.session[key] = value
        return delta


def slots(values: dict[str, Any]) -> dict[str, Any]:
    """A key of ADK's may be longer than one of the store's, so it is kept beside its value."""
    return {f"key/{short(key)}": [key, value] for key, value in values.items()}


class SharedState:
    """What the sessions of one app share. Each key is a row, so writers of different keys never undo each other."""

    def __init__(self, db: AsyncStore, app: str) -> None:
        self._db, self._app = db, short(app)
        self._app_values = db.state(owner=f"adk-app/{self._app}")

    async def of_app(self) -> dict[str, Any]:
        return dict(slot for _, slot in await self._app_values.list("adk-app"))

    async def of_user(self, user: str) -> dict[str, Any]:
        return dict(slot for _, slot in await self._db.state(owner=user).list(f"adk-user/{self._app}"))

    async def with_prefixes(self, user: str) -> dict[str, Any]:
        scopes = {State.APP_PREFIX: await self.of_app(), State.USER_PREFIX: await self.of_user(user)}
        return {prefix + key: value for prefix, values in scopes.items() for key, value in values.items()}

    async def update(self, user: str, delta: Delta) -> None:
        for key, slot in slots(delta.user).items():
            await self._db.state(owner=user).put(f"adk-user/{self._app}", key, slot)
        for key, slot in slots(delta.app).items():
            await self._app_values.put("adk-app", key, slot)
