"""Scores code by tests that it never sees."""

from sapwood.rewards.unit_tests.reward import UnitTests, UnitTestsConfig

__all__ = ["UnitTests", "UnitTestsConfig"]
