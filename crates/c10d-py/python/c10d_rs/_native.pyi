from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any, TypeAlias, final

from torch import Tensor
from typing_extensions import Self

__all__ = [
    "Group",
    "Place",
    "SharedMemory",
    "Work",
    "__version__",
    "finish_for_exit",
    "is_in_callback",
    "is_plain",
    "is_set",
]
__version__: str

# The work of a call unless it has ended, and the tensors that hold its result.
_Started: TypeAlias = tuple[Work | None, list[Tensor]]

def is_in_callback() -> bool:
    """Whether this thread runs a callback that has a place in any group."""

def is_plain(tensor: Tensor) -> bool:
    """Whether the tensor's own memory is on the host, and holds its values in order."""

def is_set(variable: str) -> bool:
    """Reads an environment variable that is a switch."""

def finish_for_exit() -> None:
    """Closes all groups, as the end of the process would."""

@final
class SharedMemory:
    def __new__(cls, bytes: int) -> Self: ...
    @property
    def address(self) -> int: ...

@final
class Work:
    @property
    def is_ordered(self) -> bool:
        """False for sends and receives, which end in any order."""

    def wait(self, seconds: float | None = None) -> bool:
        """Tells whether the work has ended, in success or in failure."""

    def start_deadline(self) -> None:
        """Starts the timeout of a receive, which otherwise starts with the call of `outcome`."""

    def outcome(self) -> int | None:
        """Waits, and raises the work's error or gives the sender of a received message."""

@final
class Place:
    """A callback's place in its group's order. Inside `with`, this thread's calls run there."""

    def wait(self, seconds: float) -> bool:
        """Tells whether all earlier work has ended."""

    def give_up(self) -> None: ...
    def __enter__(self) -> None: ...
    def __exit__(self, _kind: object, _error: object, _traceback: object) -> None: ...

@final
class Group:
    def __new__(
        cls, store: object, server: tuple[str, int] | None, rank: int, size: int, timeout: timedelta
    ) -> Self: ...
    def subgroup(self, ranks: Sequence[int], timeout: timedelta) -> Group: ...
    def shrink_to(self, ranks: Sequence[int], timeout: timedelta) -> Group:
        """Like `subgroup`, but this group may have failed."""

    def start(self, method: str, given: tuple[Any, ...], options: object) -> _Started:
        """Does what the `ProcessGroup` method of this name does. The tensors must be plain."""

    def start_unobserved(
        self, method: str, given: tuple[Any, ...], options: object
    ) -> _Started | None:
        """Like `start`, but gives `None` if the call must go through PyTorch's dispatcher."""

    def settle(self) -> None:
        """Waits for all that would run before this thread's next call."""

    def reserve(self, on_making_way: Callable[[], object]) -> Place | None:
        """`on_making_way` is called if the callback gives up its place in order to wait.

        Gives `None` if the group is closed.
        """

    @property
    def is_in_place(self) -> bool:
        """Whether this thread runs a callback that has a place in this group."""

    def issued(self) -> int:
        """How many collectives the program has asked for."""

    def set_timeout(self, timeout: timedelta) -> None: ...
    def abort(self, reason: str) -> None: ...
    def close(self) -> None: ...
