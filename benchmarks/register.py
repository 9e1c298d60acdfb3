"""What importing the plugin and calling `register()` adds to a new process."""

import statistics
import subprocess
import sys

TARGET = 0.2
PROGRAM = """
import time
start = time.perf_counter()
import vllm_ext_ascend
vllm_ext_ascend.register()
print(time.perf_counter() - start)
"""

if __name__ == "__main__":
    command = [sys.executable, "-c", PROGRAM]
    seconds = statistics.median(float(subprocess.check_output(command)) for _ in range(7))
    print(f"{seconds:.3f} s; at most {TARGET}, {'met' if seconds <= TARGET else 'MISSED'}")
