"""Results as plain data, and their files. Nothing here imports torch or prints."""
