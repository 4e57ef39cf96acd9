"""The figures of each device and host are measured, stated, or taken from the catalog of cards."""
