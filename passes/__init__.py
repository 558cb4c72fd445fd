"""The rewrites, one file or folder for each family."""
