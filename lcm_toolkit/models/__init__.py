"""Model families behind one denoiser interface, their loading, and LoRA."""
