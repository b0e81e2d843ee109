"""Each Python process of the engines' stages imports this first.

An engine's imports make millions of objects that live to the end. Looking for cycles among them,
as they grow and again at exit, would take about a tenth of a test's time.
"""

import atexit
import gc

gc.set_threshold(1_000_000)
atexit.register(gc.freeze)
