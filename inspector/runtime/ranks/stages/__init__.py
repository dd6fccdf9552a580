"""A target as a pipeline: probe its forward, choose the cuts, keep one rank's stages, run them."""
