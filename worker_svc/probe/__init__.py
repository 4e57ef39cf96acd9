"""Time a worker's device and links, and test that the device computes rightly."""

# With this variable, `evener serve` names the file that `remembered.py` keeps a worker's speeds in.
SPEEDS_FILE = "EVENER_SPEEDS_FILE"
