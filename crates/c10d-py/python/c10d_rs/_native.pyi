from collections.abc import Sequence
from datetime import timedelta
from typing import TypeAlias, final

from typing_extensions import Self, Unpack

__all__ = ["Group", "Work", "__version__"]
__version__: str

# What keeps the memory allocated, its address, its length in bytes, and the dtype's name.
_Span: TypeAlias = tuple[object, int, int, str]
# The collective's name, its inputs, its outputs, and then its operator, root or splits.
_Call: TypeAlias = tuple[str, Sequence[_Span], Sequence[_Span], Unpack[tuple[object, ...]]]

@final
class Work:
    def wait(self, seconds: float | None = None) -> bool:
        """Tells whether the work has ended, in success or in failure."""

    def start_deadline(self) -> None:
        """Starts the timeout of a receive, which otherwise starts with the call of `outcome`."""

    def outcome(self) -> int | None:
        """Waits, and raises the work's error or gives the sender of a received message."""

@final
class Group:
    def __new__(
        cls, store: object, server: tuple[str, int] | None, rank: int, size: int, timeout: timedelta
    ) -> Self: ...
    def subgroup(self, ranks: Sequence[int], timeout: timedelta) -> Group: ...
    def run(self, calls: Sequence[_Call], timeout: timedelta | None) -> None: ...
    def start(self, calls: Sequence[_Call], timeout: timedelta | None) -> Work: ...
    def send(self, tensor: _Span, peer: int, tag: int) -> Work: ...
    def recv(self, tensor: _Span, peer: int | None, tag: int) -> Work: ...
    def completed_calls(self) -> int: ...
    def set_timeout(self, timeout: timedelta) -> None: ...
    def abort(self, reason: str) -> None: ...
    def close(self) -> None: ...
