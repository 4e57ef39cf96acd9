"""Find the host's cards and their back-end modules, and open them."""
