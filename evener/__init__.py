"""All of Evener's services share this package. Every module but `evener.v1` is internal."""

__version__ = "0.1.0"
