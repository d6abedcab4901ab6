"""One script per DVC stage: read, call the library, write."""

import gc
import os

# Imports are most of a stage's time, and make no garbage. `run_main` turns the collector on again.
gc.disable()
# Our loops have their own threads. Those of OpenBLAS would only spin, from the moment it loads.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
