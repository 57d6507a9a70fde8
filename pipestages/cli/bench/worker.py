"""The process that measures one repeat of one run: `python -m pipestages.cli.bench.worker REQUEST ANSWER`."""

import json
import logging
import sys
import traceback
from logging.handlers import BufferingHandler
from pathlib import Path
from typing import Any, Dict

from pipestages.base.failures import RunFailed
from pipestages.cli import console
from pipestages.errors import UserError
from pipestages.run.storage import folder


def main(request_file: str, answer_file: str) -> None:
    request = json.loads(Path(request_file).read_text(encoding="utf-8"))
    # The warnings are kept for the parent to show, since all that is printed here goes to a log.
    logger, held = logging.getLogger("pipestages"), BufferingHandler(sys.maxsize)
    logger.addHandler(held)
    with console.messages(request.pop("verbose")):
        answer = _answer(request)
    logger.removeHandler(held)
    warnings = [record.getMessage() for record in held.buffer if record.levelno >= logging.WARNING]
    folder.write_json(Path(answer_file), {**answer, "warnings": warnings})


def _answer(request: Dict[str, Any]) -> Dict[str, Any]:
    try:
        with console.loading_quietly():
            from pipestages.cli.bench.measure import measure
        return {"measurement": measure(**request)}
    except Exception as error:
        traceback.print_exc()
        explained = isinstance(error, (UserError, RunFailed))
        first_line = str(error).strip().partition("\n")[0]
        return {"error": str(error) if explained else f"{type(error).__name__}: {first_line}"}


if __name__ == "__main__":
    main(*sys.argv[1:])
