"""Real runs with pipelines, experts and context parallelism, beside emulated ones."""
