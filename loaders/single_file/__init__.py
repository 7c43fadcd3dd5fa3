"""The three components as single files: Comfy-Org's, requantised ones, GGUF and all-in-one files."""
