"""`python path/to/clone COMMAND` is the `h3-kiln` command, with nothing installed and under any folder name."""

import importlib
import importlib.util
import os
import sys

if __name__ == "__main__":
    root = os.path.dirname(os.path.realpath(__file__))
    if not __package__:
        # Python put the clone first on the path, where its `nodes` and `api` would hide other programs' modules.
        sys.path[:] = [entry for entry in sys.path if os.path.realpath(entry) != root]
        spec = importlib.util.spec_from_file_location("h3_kiln", os.path.join(root, "__init__.py"))
        assert spec and spec.loader
        sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[spec.name])
    sys.exit(importlib.import_module(f"{__package__ or 'h3_kiln'}.api.cli").main())
