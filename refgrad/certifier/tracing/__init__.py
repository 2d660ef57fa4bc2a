"""From a user's function to the programs that the checks run."""
