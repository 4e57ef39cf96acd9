import io

from rich.console import Console

from evener_cli.output import progress_lines
from evener_cli.output.progress_lines import ProgressLines
from testbed.waiting import eventually


def test_a_file_gets_the_latest_activity_again_and_again_and_a_terminal_gets_none(monkeypatch):
    monkeypatch.setattr(progress_lines, "INTERVAL_S", 0.01)
    file, terminal = io.StringIO(), io.StringIO()
    with (
        ProgressLines(Console(file=terminal, force_terminal=True), "Downloading"),
        ProgressLines(Console(file=file, force_terminal=False), "Downloading") as lines,
    ):
        eventually(lambda: file.getvalue().count(" Downloading\n") > 1)
        lines.activity = "Quantising"
        eventually(lambda: " Quantising\n" in file.getvalue())
    assert not terminal.getvalue()
