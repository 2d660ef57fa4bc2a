"""What a sweep asks for: its file, its keys, and the arguments and sizes that they describe."""
