"""What is kept on disk, and the digests that say whether it still holds."""
