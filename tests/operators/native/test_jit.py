import os
import subprocess
import sys

KERNEL = """
import numpy as np

def total(count):
    if count < 0:
        raise ValueError("negative")
    return len(np.empty(count))
"""
SCRIPT = """
import sys, kernel
from thinwire.operators.native.jit import jit
total = jit(kernel.total)
try:
    total(-1)
except ValueError as error:
    print(error, total(21), "numba.np.linalg" in sys.modules)
"""


def run_kernel(folder, cache):
    folders = dict.fromkeys(("HOME", "XDG_CACHE_HOME", "NUMBA_CACHE_DIR"), str(cache))
    command = [sys.executable, "-c", SCRIPT]
    return subprocess.check_output(command, cwd=folder, env=os.environ | folders, text=True).split()


def test_a_cached_kernel_runs_without_loading_the_compiler(tmp_path):
    (tmp_path / "kernel.py").write_text(KERNEL)
    assert run_kernel(tmp_path, tmp_path / "cache") == ["negative", "21", "True"]
    assert run_kernel(tmp_path, tmp_path / "cache") == ["negative", "21", "False"]


def test_a_kernel_runs_where_no_folder_can_hold_its_cache(tmp_path):
    (tmp_path / "kernel.py").write_text(KERNEL)
    blocked = tmp_path / "__pycache__"
    blocked.write_text("A file where a folder should be stops even root.")
    assert run_kernel(tmp_path, blocked)[:2] == ["negative", "21"]
