"""Times rules beside plain autodiff and PyTorch."""
