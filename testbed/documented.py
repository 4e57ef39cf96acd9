"""Read the settings that `docs/clients.md` gives each app, so that tests use those very ones."""

import re
import string
from pathlib import Path

ROOT = Path(__file__).parents[1]
KEY = "example-key"


def documented(app, url, index=0):
    """Return the code block at `index` under the app's heading in docs/clients.md.

    The gateway's address in it is replaced by `url`, and the API key by `KEY`.
    """
    section = (ROOT / "docs/clients.md").read_text().partition(f"\n## {app}\n")[2]
    block = re.findall(r"^```\w+$(.*?)^```$", section, re.M | re.S)[index]
    block = block.replace("http://127.0.0.1:8080", url)
    return string.Template(block).substitute(EVENER_API_KEY=KEY)


def exported(block):
    """Return the variables that a block of shell code exports, by name."""
    return dict(re.findall(r"^export (\w+)=(.*)$", block, re.M))
