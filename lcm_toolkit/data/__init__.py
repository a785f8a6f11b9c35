"""From a user's files to cached latents and text embeddings."""
