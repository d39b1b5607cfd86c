"""Imports the `openenv` package, which is an extra and takes seconds to load."""

import os

from sapwood.errors import missing_extra

# OpenEnv has one error code for a refused action and for a crash. Sapwood's server marks a crash with this.
ENV_FAILED_PREFIX = "the environment failed: "


def load_package(what: str) -> None:
    """Imports `openenv` with its analytics and update checks off.

    If it is missing, the error says that `what` needs it.
    """
    os.environ.update(GRADIO_ANALYTICS_ENABLED="False", FASTMCP_CHECK_FOR_UPDATES="off")
    try:
        import openenv.core  # noqa: F401
    except ImportError:
        raise missing_extra(what, "openenv") from None
