"""Picture files in and out, and what a finished one says about itself."""
