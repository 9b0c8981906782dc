"""The parts of a run's log and of `pull`, without a cluster."""

import json
import os
import random

import pytest

from flodl_deploy.cli.destination import Destination, InTheWay
from flodl_deploy.cli.run_log import print_line
from flodl_modules.module_utils.agent.output import LINE_CHARS, Output
from flodl_modules.module_utils.base.files import write_json
from flodl_modules.module_utils.base.layout import Layout
from flodl_runtime.protocol import MAX_MESSAGE, decode, encode
from flodl_runtime.training import backlog, history
from flodl_runtime.training.outputs import Outputs
from flodl_runtime.training.run import RunTerms, TrainingRun


def texts_of(log):
    texts, position = [], 0
    while (read := log.read(position))[1] > position:
        texts, position = texts + [line["text"] for line in read[0]], read[1]
    return texts


@pytest.mark.parametrize("seed", range(5))
def test_every_line_is_logged_once_whatever_connections_break(tmp_path, seed):
    chance, lines, past = random.Random(seed), backlog.Backlog(), history.History(tmp_path / "state")
    past.note(TrainingRun(terms=RunTerms("id")), [])
    printed = [f"{n} " + chance.choice(["", "\N{ROCKET}" * (LINE_CHARS - 9), '"\n\\']) for n in range(60)]
    for text in [*printed, None]:
        lines.add("id", 0, [text] if text else [])
        for fields in lines.unsent() if not text or chance.random() < 0.5 else ():
            message, fate = encode("output", **fields), chance.random() if text else 1
            assert len(message) <= MAX_MESSAGE
            last = past.hear_output("a", "process", decode(message)) if fate > 0.2 else None
            if fate < 0.4:  # the message is lost, or the answer
                lines.rewind()
                break
            lines.acknowledge(last)
    assert texts_of(past.log_of(past.runs[0])) == printed


def test_a_flood_costs_its_oldest_lines_and_says_so(monkeypatch):
    monkeypatch.setattr(backlog, "KEPT_BYTES", 1000)
    lines = backlog.Backlog()
    lines.add("id", 0, [str(number) for number in range(100)])
    note, *rest = (row[3] for message in lines.unsent() for row in message["lines"])
    assert note.startswith(f"Up to {100 - len(rest)} lines are missing") and rest[-1] == "99"


def test_a_long_log_keeps_its_start_and_end_and_old_runs_go(tmp_path, monkeypatch):
    monkeypatch.setattr(history, "SEGMENT_BYTES", 500)
    past = history.History(tmp_path / "state")
    for number in range(1, history.RUNS_KEPT + 3):
        past.note(TrainingRun(number, terms=RunTerms(f"id{number}")), [])
        past.log_of(past.runs[-1]).append([history.own_line("first")])
    log = past.log_of(past.runs[-1])
    for number in range(100):
        log.append([history.own_line(str(number))])
    texts = texts_of(log)
    assert (texts[0], texts[-1]) == ("first", "99") and sum("not kept" in text for text in texts) == 1
    assert len(list((tmp_path / "logs/runs").iterdir())) == history.RUNS_KEPT
    stored = history.History(tmp_path / "state").runs
    assert [(one["run"], one["outcome"]) for one in stored[-2:]] == [(21, "replaced"), (22, "running")]


def test_progress_bars_and_long_lines_become_lines_and_steer_no_terminal(capfd):
    heard = []
    output = Output(0, lambda rank, lines: heard.extend(lines))
    os.write(output.shared, b"\r10%\r20%\r\n\n\xff" + b"x" * LINE_CHARS + b"\nend")
    output.close()
    assert heard == ["10%", "20%", "", "\ufffd" + "x" * (LINE_CHARS - 1), "x", "end"]
    capfd.readouterr()
    print_line({"host": "a", "rank": 0, "text": "\x1b[31mred\x1b]0;title\x07\t."})
    assert capfd.readouterr().out == "[a:0] red ]0;title \t.\n"


def test_a_host_reads_nothing_through_a_link_or_outside_the_runs_folder(tmp_path):
    layout, folder = Layout(tmp_path / "host"), tmp_path / "run"
    folder.mkdir()
    (tmp_path / "secret").write_text("secret")
    (folder / "file").symlink_to(tmp_path / "secret")
    (folder / "folder").symlink_to(tmp_path)
    os.mkfifo(folder / "pipe")
    folders = {"run": {"path": str(folder), "since": 0, "shared": None}}
    write_json(layout.state / "outputs.json", {"runs": [{"id": "id", "folders": folders}]})
    names = [
        "run/file",
        "run/folder/secret",
        "run/../secret",
        f"run/{tmp_path}/secret",
        "run/pipe",
        "run/gone",
    ]
    reply = Outputs(layout).contents("id", [(name, None, 0) for name in names])
    assert [list(json.loads(line)) for line in reply] == [["fault"]] * len(names)


def test_pull_replaces_only_what_it_wrote_and_writes_through_no_link(tmp_path):
    def receive(name, text):
        destination, stamp = Destination(tmp_path / "out", "id", 1), [len(text), 10**18]
        with destination.opened():
            with destination.open(name, stamp, 0) as stream:
                stream.write(text)
            destination.finish(name, stamp, 0o644)

    file = tmp_path / "out/a/model"
    receive("a/model", b"one")
    receive("a/model", b"second")
    assert file.read_bytes() == b"second"
    file.write_bytes(b"edited")
    (tmp_path / "out/b").symlink_to(tmp_path)
    (tmp_path / "out/a/dangling").symlink_to(tmp_path / "victim")
    for name in ("a/model", "a/model/below", "b/victim", "a/dangling", "a/../../victim"):
        with pytest.raises(InTheWay):
            receive(name, b"third")
    assert file.read_bytes() == b"edited" and not (tmp_path / "victim").exists()
