import os

# Set before torch loads: threads that spin while they wait crawl on a machine with other work.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
