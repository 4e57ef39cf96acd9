"""Real models that tests and benchmarks fetch."""

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
