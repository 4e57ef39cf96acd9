"""What a worker finds out about its host, its device and its links."""

# With this variable, `evener serve` names the file that `remembered.py` keeps a worker's speeds in.
SPEEDS_FILE = "EVENER_SPEEDS_FILE"
