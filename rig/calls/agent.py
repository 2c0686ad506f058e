"""What a conversation needs of the agent that runs its commands, where there is one."""

from typing import TYPE_CHECKING, Protocol

from rig.core.errors import RigError
from rig.policies.history import Branch, Start

if TYPE_CHECKING:
    from rig.calls.conversation import Conversation


class CapReached(RigError):
    """The attempt has used up its calls or its time. The message is its status."""


class Resumed(Exception):
    """A kept branch has added to the history, so the call must be made anew."""


class Agent(Protocol):
    def check_caps(self) -> None:
        """Before a call that counts. Raises CapReached."""

    def work(self, conversation: "Conversation", wanted: Start) -> Branch:
        """Let a conversation that a policy started run its commands."""

    def keep(self, branch: Branch) -> None: ...
