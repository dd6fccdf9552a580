"""The mechanisms that change a live model. Unlike the classes in `kinds`, these need torch."""
