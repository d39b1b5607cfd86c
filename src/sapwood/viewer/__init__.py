"""Shows training runs on a web page, which is either served live or written as one file."""

from sapwood.viewer.page import write_page
from sapwood.viewer.server import serve

__all__ = ["serve", "write_page"]
