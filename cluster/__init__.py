"""Several GPUs or machines, on Ray. Only `ray_driver.py`, which runs as its own process, imports Ray."""
