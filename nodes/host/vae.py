"""Our VAE in the shape that ComfyUI's VAE Encode and Decode expect."""

from typing import TYPE_CHECKING, NoReturn

import numpy as np
import torch

from ...engine.pictures.references import MIN_SIDE, to_floats, to_images
from ...engine.size import Size
from ...errors import KilnError
from . import model_management
from .progress import CoreNodeProgress
from .stand_ins import DeviceChoice, missing_part

if TYPE_CHECKING:  # it imports diffusers, and ComfyUI imports this file as it starts
    from ...loaders.handles import VaeHandle


class KilnVae:
    latent_dim = 3  # a time axis of one frame

    def __init__(self, handle: "VaeHandle") -> None:
        self.handle = handle
        self.latent_channels: int = handle.config["latent_channels"]
        self.downscale_ratio = handle.ratio
        self.upscale_ratio = handle.ratio
        self.patcher = DeviceChoice.default()
        self.device: torch.device = self.patcher.load_device  # Select VAE Device sets it on a copy

    def __getattr__(self, name: str) -> NoReturn:
        raise missing_part(name, "VAE", "Load VAE")

    def encode(self, pixels: torch.Tensor) -> torch.Tensor:
        """The posterior's mean. Like ComfyUI's VAEs, it crops about the centre to whole latent pixels."""
        from ...pipeline import vae_stages

        progress = CoreNodeProgress()
        latents = []
        for image in to_images(pixels, "pixels"):
            if min(image.size) < MIN_SIDE:
                raise KilnError(f"pixels is {Size(*image.size)}. Each side needs {MIN_SIDE} or more: enlarge it.")
            left = image.width % self.downscale_ratio // 2
            top = image.height % self.downscale_ratio // 2
            frame = torch.from_numpy(np.array(image.convert("RGB")))[top:, left:]
            latents.append(vae_stages.encode_picture(self.handle, frame, True, self.device, progress).mean())
        return model_management.to_intermediate(torch.cat(latents)[:, :, None])

    def decode(self, latent: torch.Tensor) -> torch.Tensor:
        from ...memory import estimates, kernel_cache
        from ...pipeline import needs, vae_stages

        latents = latent[:, :, None] if latent.ndim == 4 else latent
        if latents.ndim != 5 or latents.shape[1:3] != (self.latent_channels, 1) or not latents.numel():
            raise KilnError(
                f"The latent is {list(latent.shape)}, and this VAE takes [batch, {self.latent_channels}, 1, height, "
                "width]. Use a latent from the H3 Kiln Sampler, or from VAE Encode with this VAE."
            )
        progress = CoreNodeProgress()
        size = Size.of(latents).times(self.downscale_ratio)
        stage = needs.of_vae(self.handle, "decoder", size, True, self.device, estimates.results(size, len(latents)))
        kernels = kernel_cache.choose_kernels(self.device, None, "bf16", "exact", progress, vae=self.handle.config)
        for note in kernels.notes:
            progress.warn(note)
        decoded = vae_stages.decode(self.handle, latents.float().cpu(), size, stage, kernels, self.device, progress)
        return to_floats(model_management.to_intermediate(decoded.pixels))

    def encode_tiled(self, pixels: torch.Tensor, **tiling: object) -> torch.Tensor:
        _explain_tiling()
        return self.encode(pixels)

    def decode_tiled(self, latent: torch.Tensor, **tiling: object) -> torch.Tensor:
        _explain_tiling()
        return self.decode(latent)

    def spacial_compression_decode(self) -> int:
        return self.downscale_ratio

    def spacial_compression_encode(self) -> int:
        return self.downscale_ratio

    def temporal_compression_decode(self) -> None:
        return None


def _explain_tiling() -> None:
    CoreNodeProgress().warn("This VAE always works in the tiles that it was made for; the node's tile size is unused.")


def checked_vae(vae: object) -> KilnVae:
    if not isinstance(vae, KilnVae):
        raise KilnError("vae comes from another loader. Connect the H3 Kiln VAE Loader.")
    return vae


def handle_of(vae: object) -> "VaeHandle":
    """For the Sampler, which runs all its stages on one device."""
    own = checked_vae(vae)
    if own.device != model_management.device():
        raise KilnError(
            f"Select VAE Device has moved the VAE to {own.device}, and the Sampler decodes on its own device. Remove "
            "that node, or use KSampler and VAE Decode."
        )
    return own.handle
