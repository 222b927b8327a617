"""The program that each local rank runs."""

import importlib
import json
import os
import sys
import threading
import traceback
from pathlib import Path
from typing import Any

from .. import train as training
from ..configs import Failure, config_from_dict
from ..parallel.job import JOB_FOLDER, abort, leave


def train(config: dict[str, Any]) -> dict[str, Any]:
    return training.train(config_from_dict(config))


def _main() -> None:
    threading.Thread(target=_die_with_launcher, daemon=True).start()
    folder, rank = Path(os.environ[JOB_FOLDER]), os.environ["RANK"]
    call = json.loads((folder / "call.json").read_text())
    sys.path[:] = call["path"]
    module, _, name = call["function"].partition(":")
    try:
        result = getattr(importlib.import_module(module), name)(*call["arguments"])
    except Failure as failure:
        abort(failure)
    except BaseException:
        if rank != "0":
            traceback.print_exc()
        abort(Failure(f"rank {rank} failed:\n{traceback.format_exc().rstrip()}"))
    if rank == "0":
        (folder / "result.json").write_text(json.dumps(result))
    leave()


def _die_with_launcher() -> None:
    """The launcher holds the other end of our standard input, however it ends."""
    os.read(0, 1)
    os._exit(1)


if __name__ == "__main__":
    _main()
