"""Several GPUs or machines, on Ray. Only `relay.py`, which runs as a process of its own, imports Ray."""
