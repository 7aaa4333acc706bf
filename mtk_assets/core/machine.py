"""This machine's CPU, and the cores and memory that a process may use."""

import math
import os
import platform
from contextlib import suppress
from itertools import product
from pathlib import Path

CPU_INFO = Path("/proc/cpuinfo")
OWN_CGROUPS, CGROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
CPU_QUOTA = CGROUPS / "cpu.max"


def processor_name() -> str:
    lines = CPU_INFO.read_text().splitlines() if CPU_INFO.exists() else []
    facts = {key.strip(): value.strip() for key, _, value in (line.partition(":") for line in lines)}
    # Virtual machines give one name to processors of different vector widths.
    vectors = [kind for kind in ("avx2", "avx512f") if kind in facts.get("flags", "").split()]
    return ", ".join([facts.get("model name", platform.machine()), *vectors[-1:]])


def usable_cpus() -> int:
    """A container with a quota of a few cores still sees all those of its host."""
    cpus = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    with suppress(OSError, ValueError):  # "max" is no quota
        quota, period = map(int, CPU_QUOTA.read_text().split())
        cpus = min(cpus, math.ceil(quota / period))
    return cpus


def usable_memory() -> int:
    """In bytes: the host's, or the lowest limit that a container or a scheduler has set."""
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for line in OWN_CGROUPS.read_text().splitlines() if OWN_CGROUPS.exists() else []:
        _, controller, path = line.split(":", 2)
        group = Path(path.lstrip("/"))
        for folder, name in product([group, *group.parents], ["memory.max", "memory.limit_in_bytes"]):
            with suppress(OSError, ValueError):  # "max" is no limit
                limits.append(int((CGROUPS / controller / folder / name).read_text()))
    return min(limits)
