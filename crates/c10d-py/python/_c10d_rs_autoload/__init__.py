"""What `import torch` runs in every program once the wheel is installed.

It is a package of its own, because importing any part of `c10d_rs` loads and registers the backend.
"""

import os


def load() -> None:
    if os.environ.get("C10D_REPLACE_GLOO"):
        import c10d_rs  # noqa: F401
