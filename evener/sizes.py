"""Read a number of tokens as people write it, such as `128k`."""

import re


def expand_size(text: str) -> str:
    """Turn `128k` into `131072`, and `1m` into `1048576`. Any other text stays as it is."""
    if found := re.fullmatch(r"(\d{1,9}(?:\.\d+)?) ?([km])", text.strip().lower()):
        return str(round(float(found[1]) * (2**10 if found[2] == "k" else 2**20)))
    return text
