"""Every module that imports ComfyUI's internals."""
