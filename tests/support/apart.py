"""A second Python process, for code that changes its process for good."""

import importlib
import multiprocessing
import os
import sys
from concurrent.futures import ProcessPoolExecutor

from install import ROOT


def _start(environment):
    sys.path.append(str(ROOT / "tests"))
    importlib.import_module("conftest")
    os.environ.update(environment)


class Apart(ProcessPoolExecutor):
    def __init__(self, **environment):
        super().__init__(1, multiprocessing.get_context("spawn"), _start, (environment,))

    def __call__(self, function, *args, **options):
        return self.submit(function, *args, **options).result()
