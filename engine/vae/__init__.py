"""The VAE: encoding, tiled decoding and previews."""
