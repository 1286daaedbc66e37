"""diffusers:NAME: the autoencoders of diffusion models."""
