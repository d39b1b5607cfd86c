"""Runs at the start of every interpreter that a test starts, since conftest.py puts it on PYTHONPATH.

With Python's usual thresholds, garbage collection takes a quarter of the time that importing torch does.
"""

import gc

gc.set_threshold(200_000, 50, 50)
