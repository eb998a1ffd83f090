"""Freed memory serves the next step, in any thread."""

import platform
import subprocess
import sys

import pytest

STEPS = """
import resource, threading
from distgp.allocator import reuse_freed_memory

def train():
    reuse_freed_memory()
    for step in range(6):
        if step == 2:
            before = resource.getrusage(resource.RUSAGE_THREAD).ru_minflt
        held = [bytearray(12 << 20) for _ in range(10)]
        del held
    print(resource.getrusage(resource.RUSAGE_THREAD).ru_minflt - before)

threading.Thread(target=train).start()
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="needs glibc")
def test_later_steps_of_a_thread_fault_in_no_new_pages():
    faults = subprocess.run([sys.executable, "-c", STEPS], capture_output=True, text=True, check=True).stdout
    assert int(faults) < 1000  # one step's arrays have 30,000 pages
