from queue import Queue

from ddre_cli.progress import report_progress, write_progress_lines


def test_progress_lines_show_the_current_stage():
    lines = Queue()
    with write_progress_lines(lines.put, interval=0.001):
        report_progress("Annealing", 0.25)
        while (line := lines.get(timeout=30)).endswith("Starting"):
            pass
    assert line.endswith(" s] Annealing (25%)")
