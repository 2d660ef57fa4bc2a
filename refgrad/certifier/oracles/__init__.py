"""What the gradient should be, and how far from it a sound rule may lie."""
