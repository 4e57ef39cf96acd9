"""The figures of each device and host: measured, stated, or from the catalog of cards."""
