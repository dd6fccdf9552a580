"""Results as text, each on one screen."""
