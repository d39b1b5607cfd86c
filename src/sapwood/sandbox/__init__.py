"""Runs untrusted Python with no network, no host files and fixed limits."""

from sapwood.sandbox.config import SandboxConfig
from sapwood.sandbox.process import SandboxError
from sapwood.sandbox.sandbox import Result, Sandbox

__all__ = ["Result", "Sandbox", "SandboxConfig", "SandboxError"]
