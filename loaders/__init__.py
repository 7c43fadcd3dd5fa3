"""Files to weights: find, check, read and prepare them, within the memory budget."""
