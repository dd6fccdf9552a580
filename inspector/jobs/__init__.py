"""A `Job` as plain data, and the runner that gives each one a clean process. No torch."""
