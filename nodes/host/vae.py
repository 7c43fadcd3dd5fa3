"""Our VAE in the shape that core's VAE Encode and Decode expect."""

from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from ...engine.pictures.references import MIN_SIDE, to_images
from ...engine.size import Size
from ...errors import KilnError
from . import model_management
from .progress import CoreNodeProgress, to_image

if TYPE_CHECKING:
    from ...loaders.handles import VaeHandle


class KilnVae:
    def __init__(self, handle: "VaeHandle") -> None:
        self.handle = handle
        self.latent_channels: int = handle.config["latent_channels"]
        self.downscale_ratio: int = handle.ratio

    def encode(self, pixels: torch.Tensor) -> torch.Tensor:
        """The posterior's mean. Like core's VAEs, it crops about the centre to whole latent pixels."""
        from ...pipeline import vae_stages

        progress, latents = CoreNodeProgress(), []
        for image in to_images(pixels, "pixels"):
            if min(image.size) < MIN_SIDE:
                raise KilnError(
                    f"pixels is {image.width}x{image.height}. Each side needs {MIN_SIDE} or more: enlarge it."
                )
            left, top = (side % self.downscale_ratio // 2 for side in image.size)
            frame = torch.from_numpy(np.array(image.convert("RGB")))[top:, left:]
            latents.append(
                vae_stages.encode_picture(self.handle, frame, True, model_management.device(), progress).mean()
            )
        return torch.cat(latents)[:, :, None]

    def decode(self, latent: torch.Tensor) -> torch.Tensor:
        from ...memory import estimates, kernel_cache
        from ...pipeline import needs, vae_stages

        latents = latent[:, :, None] if latent.ndim == 4 else latent
        if latents.ndim != 5 or latents.shape[1:3] != (self.latent_channels, 1) or not latents.numel():
            raise KilnError(
                f"The latent is {list(latent.shape)}, and this VAE takes [batch, {self.latent_channels}, 1, height, "
                "width]. Use a latent from the H3 Kiln Sampler, or from VAE Encode with this VAE."
            )
        progress, device = CoreNodeProgress(), model_management.device()
        size = Size.of(latents).times(self.downscale_ratio)
        stage = needs.of_vae(self.handle, "decoder", size, True, device, estimates.results(size, len(latents)))
        kernels = kernel_cache.choose_kernels(device, None, "bf16", "exact", progress, vae=self.handle.config)
        decoded = vae_stages.decode(self.handle, latents.float(), size, stage, kernels, device, progress)
        return to_image(decoded.pixels)

    def encode_tiled(self, pixels: torch.Tensor, **tiling: Any) -> torch.Tensor:
        _explain_tiling()
        return self.encode(pixels)

    def decode_tiled(self, latent: torch.Tensor, **tiling: Any) -> torch.Tensor:
        _explain_tiling()
        return self.decode(latent)

    def spacial_compression_decode(self) -> int:
        return self.downscale_ratio

    spacial_compression_encode = spacial_compression_decode

    def temporal_compression_decode(self) -> None:
        return None


def _explain_tiling() -> None:
    CoreNodeProgress().warn(
        "This VAE always works in the 256 px tiles it was made for; the node's tile size is unused."
    )


def handle_of(vae: object) -> "VaeHandle":
    if not isinstance(vae, KilnVae):
        raise KilnError("vae comes from another loader. Connect the H3 Kiln VAE Loader.")
    return vae.handle
