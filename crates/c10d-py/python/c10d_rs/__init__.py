"""A CPU backend for `torch.distributed`.

Import this, and then call `torch.distributed.init_process_group("c10d_rs")`. Or have it take Gloo's
place, with `replace_gloo()` or with `C10D_REPLACE_GLOO=1` and no import.
"""

from . import _native
from ._native import __version__
from ._selection import register as _register
from ._selection import replace_gloo
from ._shared import empty

__all__ = ["__version__", "empty", "replace_gloo"]

_register()
if _native.is_set("C10D_REPLACE_GLOO"):
    replace_gloo()
