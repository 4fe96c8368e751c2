"""Whose conversations a call may reach."""

import enum
from typing import Any, Final, TypeAlias

import msgspec
from msgspec import UNSET, UnsetType

from store.errors import InvalidArgument, NotOwner
from store.model import arguments


class Everyone(enum.Enum):
    """The type of `EVERYONE`."""

    EVERYONE = "everyone"

    def __repr__(self) -> str:
        return "EVERYONE"


EVERYONE: Final = Everyone.EVERYONE
"""As ``owner``, it reaches every conversation, whoever owns it."""

Owner: TypeAlias = str | Everyone | UnsetType
"""What a caller passes. ``None`` is refused, since that is how a missing user id looks."""
Reach: TypeAlias = str | Everyone | None
"""One owner's conversations, everyone's, or with ``None`` those that have no owner."""

REMEDY = "Pass owner= with the user's id, or owner=EVERYONE to act for all. Store(..., owner=EVERYONE) does so always."


def name_in(reach: Reach) -> str | None:
    return reach if isinstance(reach, str) else None


def reaches(reach: Reach, owner: str | None) -> bool:
    return reach is EVERYONE or reach == owner


class Access(msgspec.Struct, frozen=True):
    """What leaving ``owner`` out means to one store. If that is a name, the store refuses any other."""

    default: Reach = None

    @property
    def is_limited(self) -> bool:
        return isinstance(self.default, str)

    def reach(self, owner: Any) -> Reach:
        if owner is UNSET:
            return self.default
        if owner is None:
            raise InvalidArgument("owner is None. Pass the user's id, or owner=EVERYONE to act for all.")
        reach = EVERYONE if owner is EVERYONE else arguments.name(owner, "owner")
        if self.is_limited and reach != self.default:
            raise NotOwner(f"This store is a view for {self.default!r}, so it cannot act for {reach!r}.")
        return reach

    def named(self, owner: Any) -> str:
        """For what makes sense only for one owner."""
        if (name := name_in(self.reach(owner))) is None:
            raise InvalidArgument("This needs one owner. Pass owner= with the user's id.")
        return name

    def must_be_whole(self, method: str) -> None:
        if self.is_limited:
            raise NotOwner(f"{method} works on the whole store, and this is a view for {self.default!r}.")
