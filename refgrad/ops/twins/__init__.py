"""What a JAX user would write, where benchmarks race against that and not the specification."""
