"""What importing the package adds to importing `lightning.pytorch`.

python benchmarks/import_time.py
"""

import statistics
import subprocess
import sys

CODE = """
import time, lightning.pytorch
start = time.perf_counter()
import lightning_utils
print(time.perf_counter() - start)
"""

if __name__ == "__main__":
    seconds = [float(subprocess.check_output([sys.executable, "-c", CODE])) for _ in range(5)]
    print(f"{statistics.median(seconds):.2f} s, the median of 5 fresh processes")
