"""Defaults for a process of our own that are right on a shared machine."""

import os
import sys


def share_the_machine() -> None:
    """Use no more threads than the CPUs that the job has, and let idle ones sleep. This must precede torch's import."""
    if "torch" in sys.modules:
        return
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
    if "OMP_NUM_THREADS" not in os.environ:
        from loky import cpu_count  # It knows of affinity masks and containers' quotas.

        cores = cpu_count(only_physical_cores=True)
        os.environ["OMP_NUM_THREADS"] = str(min(cores, int(os.environ.get("SLURM_CPUS_PER_TASK", cores))))
