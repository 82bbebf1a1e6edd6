"""A pytest plugin that gives each xdist worker its own cores, before JAX starts its threads.

Thread pools that share cores spin against each other, which adds a fifth to the processor time.
"""

import os

if (worker := os.environ.get("PYTEST_XDIST_WORKER")) and hasattr(os, "sched_setaffinity"):
    cores = sorted(os.sched_getaffinity(0))
    index, worker_count = int(worker[2:]), int(os.environ["PYTEST_XDIST_WORKER_COUNT"])
    os.sched_setaffinity(0, cores[index % worker_count :: worker_count] or cores)
