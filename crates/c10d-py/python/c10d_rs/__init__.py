"""A CPU backend for `torch.distributed`.

Import this, and then call `torch.distributed.init_process_group("c10d_rs")`.
"""

import torch.distributed as dist

from ._group import NAME, create
from ._native import __version__

__all__ = ["__version__"]


def _register() -> None:
    """Also the entry point through which newer versions of PyTorch find the backend."""
    dist.Backend.register_backend(NAME, create, extended_api=True, devices=["cpu"])


_register()
