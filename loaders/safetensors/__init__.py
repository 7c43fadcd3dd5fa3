"""Reading safetensors files."""
