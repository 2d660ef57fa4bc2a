"""The processes in which jobs run, on this machine or on a cluster."""
