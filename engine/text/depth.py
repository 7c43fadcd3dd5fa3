"""How much of the text encoder runs. This needs no library."""

ENCODER_LAYERS = 50  # the conditioning is the state after this many
