"""An OpenEnv server as an environment. The package takes seconds to import, so only `sessions` does."""

import os

from sapwood.errors import missing_extra

# OpenEnv has one error code for a refused action and for a crash. Sapwood's own server tells them apart.
FAILED = "the environment failed: "


def is_url(env: object) -> bool:
    return isinstance(env, str) and "://" in env


def load_package(what: str) -> None:
    os.environ.update(GRADIO_ANALYTICS_ENABLED="False", FASTMCP_CHECK_FOR_UPDATES="off")
    try:
        import openenv.core  # noqa: F401
    except ImportError:
        raise missing_extra(what, "openenv") from None
