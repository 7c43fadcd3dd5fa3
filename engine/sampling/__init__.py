"""From noise to a latent: schedules, solvers and the denoiser."""
