"""Running the line that a user would type on a cluster, here and as one rank.

The real launchers read their own flags and files. Only their last act, starting the ranks, is ours.
Importing this package does not import torch.
"""
