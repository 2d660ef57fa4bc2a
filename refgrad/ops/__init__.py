"""What each op is: its plain forward and its cases. One module a family."""
