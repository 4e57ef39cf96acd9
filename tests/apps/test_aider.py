import subprocess

import pytest

from testbed.documented import ROOT, documented, exported
from testbed.fakes.dialects import QWEN_JSON

pytestmark = pytest.mark.apps

AIDER = ROOT / ".build/apps/aider/bin/aider"
OFFLINE = "--no-analytics", "--no-check-update", "--no-show-release-notes"
EDIT = """greet.py
```python
<<<<<<< SEARCH
{}
=======
print("Grüezi")
>>>>>>> REPLACE
```
"""


def test_aider_mends_a_failed_edit_and_commits_it(worker, environment, tmp_path):
    project = tmp_path / "project"
    project.mkdir()
    environment |= exported(documented("aider", worker.url))
    environment |= {"LITELLM_LOCAL_MODEL_COST_MAP": "True"}  # else it downloads a price list

    def run(*command):
        done = subprocess.run(
            command, cwd=project, env=environment, capture_output=True, text=True, timeout=600
        )
        assert done.returncode == 0, done
        return done.stdout

    (tmp_path / ".aider.model.metadata.json").write_text(documented("aider", worker.url, 1))
    (tmp_path / ".gitconfig").write_text("[user]\nname = Test\nemail = test@example.com\n")
    (project / "greet.py").write_text('print("Hello")\n')
    for command in ("init",), ("add", "."), ("commit", "-m", "Start"):
        run("git", *command)
    worker.say(QWEN_JSON.reply(EDIT.format("pass"), reasoning="A guess."))
    worker.cues = {
        "Git commit messages": "Greet in Swiss German",
        "failed to match": EDIT.format('print("Hello")'),
    }

    printed = run(AIDER, *OFFLINE, "--yes-always", "--message", "Translate it", "greet.py")
    assert "failed to match" in printed and "Warning" not in printed, printed
    assert run("git", "show", "HEAD:greet.py") == 'print("Grüezi")\n', printed
    assert run("git", "log", "-1", "--format=%s") == "Greet in Swiss German\n"
