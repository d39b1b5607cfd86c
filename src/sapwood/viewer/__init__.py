"""The web page that shows runs: served live, or written as one file."""

from sapwood.viewer.page import write_page
from sapwood.viewer.server import serve

__all__ = ["serve", "write_page"]
