import sys

from tqdm import tqdm

from mpsoftmax.run import bars


def test_a_log_gets_whole_lines_now_and_then(monkeypatch, capsys):
    clock = [0.0]
    monkeypatch.setattr("tqdm.std.time", lambda: clock[0])
    with bars.progress_bar("scanning", 100, "image", unit_scale=False) as bar:
        for second in range(100):
            clock[0] += 1
            bar.update()
            if second == 44:
                tqdm.write("news", file=sys.stderr)
    assert capsys.readouterr().err.split("\n") == [
        "scanning:  30% 30/100 [00:30<01:10,  1.00image/s]",
        "news",
        "scanning:  60% 60/100 [01:00<00:40,  1.00image/s]",
        "scanning:  90% 90/100 [01:30<00:10,  1.00image/s]",
        "",
    ]


def test_a_terminal_gets_a_bar(monkeypatch, capsys):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    bars.progress_bar("scanning", 100, "image", delay=0).close()
    assert capsys.readouterr().err.startswith("\rscanning:   0%|")
