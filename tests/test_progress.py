"""Progress shows even while one long call makes none."""

import io
import subprocess
import sys
import threading

from sccnf.progress import stopwatch


class Screen(io.StringIO):
    def __init__(self):
        super().__init__()
        self.drawn = threading.Semaphore(0)

    def write(self, text):
        if "calibrating" in text:
            self.drawn.release()
        return super().write(text)


def test_a_stopwatch_keeps_being_drawn_while_its_caller_is_blocked(monkeypatch):
    screen = Screen()
    monkeypatch.setattr(sys, "stderr", screen)
    with stopwatch("calibrating", shown=True):
        assert screen.drawn.acquire(timeout=30) and screen.drawn.acquire(timeout=30)
    assert "\n" not in screen.getvalue()


def test_progress_can_show_before_torch_is_loaded():
    code = "import sys, sccnf.cli.infer, sccnf.progress, sccnf.compiler.driver; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
