import os
import sys

from pipestages.base.notices import report_once
from pipestages.cli import console


def test_start_up_chatter_is_dropped_and_our_own_messages_are_not(monkeypatch, capfd):
    monkeypatch.delitem(sys.modules, "tensorflow")
    with console.messages(verbose=False), console.loading_quietly():
        os.write(2, b"oneDNN custom operations are on.")
        report_once("Computing in float32.")
        assert capfd.readouterr().err == ""
    assert capfd.readouterr().err == "Computing in float32.\n"
