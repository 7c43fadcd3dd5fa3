"""Files to weights: finding, checking, reading and quantising them."""
