"""One run of a script on real CPU processes, which keeps a checkpoint of every step."""

import json
import multiprocessing
import multiprocessing.connection
import os
import runpy
import socket
import sys
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil
import torch
from accelerate.utils import set_seed

from gan_common._internal.messages import UserError
from gan_common.checking.inspector import Inspector
from gan_common.checking.undoing import Journal
from gan_common.run.loop import hooks
from gan_common.training.players import when_made


@dataclass(frozen=True)
class Trial:
    folder: Path
    processes: int = 1
    accumulation_steps: int = 1
    dtype: torch.dtype = torch.float64
    steps: int = 4

    @property
    def run_folder(self) -> Path:
        return self.folder / "run"

    @property
    def checkpoints(self) -> dict[int, Path]:
        return {int(path.stem.removeprefix("step-")): path for path in self.folder.glob("checkpoints/step-*")}

    @property
    def is_exact(self) -> bool:
        return self.notes()["is_exact"]

    def notes(self) -> dict[str, Any]:
        return json.loads((self.folder / "notes.json").read_text())

    def warnings(self) -> list[str]:
        """The first line of each that the script printed."""
        lines = (self.folder / "0.log").read_text(errors="replace").splitlines()
        return list(dict.fromkeys(line for line in lines if line.startswith("Warning: ")))

    def run(self, script: Path, flags: Sequence[str], seconds: float | None = None) -> str | None:
        """None on success, else the end of what the first process to fail printed."""
        self.folder.mkdir(parents=True, exist_ok=True)
        with socket.socket() as free:
            free.bind(("127.0.0.1", 0))
            port = free.getsockname()[1]
        context: Any = multiprocessing.get_context("spawn" if sys.platform == "win32" else "forkserver")
        context.set_forkserver_preload([__name__, "torch._dynamo", "tyro", "typeguard"])  # slow imports, made once
        ranks = [context.Process(target=self._play, args=(script, flags, rank, port)) for rank in range(self.processes)]
        for process in ranks:
            process.start()
        try:
            waiting = {process.sentinel: rank for rank, process in enumerate(ranks)}
            while waiting:
                if not (ended := multiprocessing.connection.wait(list(waiting), seconds)):
                    return f"nothing: it hung for {seconds:.0f} s. Every process must make the same collective calls."
                rank = min(waiting[future] for future in ended)
                ranks[rank].join()
                if ranks[rank].exitcode:
                    return "\n".join(
                        (self.folder / f"{rank}.log").read_text(errors="replace").strip().splitlines()[-15:]
                    )
                del waiting[ranks[rank].sentinel]
        finally:
            for process in ranks:
                process.kill()
                process.join()
            Journal(self.folder / "journal").undo()
        return None

    def _play(self, script: Path, flags: Sequence[str], rank: int, port: int) -> None:
        with (self.folder / f"{rank}.log").open("w") as log:
            os.dup2(log.fileno(), 1)
            os.dup2(log.fileno(), 2)
        multiprocessing.set_start_method(None, force=True)  # the script's own workers start as they usually would
        os.environ |= {"ACCELERATE_USE_CPU": "true", "CUDA_VISIBLE_DEVICES": "", "WANDB_MODE": "disabled"}
        if self.processes > 1:
            sizes = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": self.processes, "LOCAL_WORLD_SIZE": self.processes}
            os.environ |= {name: str(value) for name, value in sizes.items()}
            os.environ |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}
            os.environ.setdefault("OMP_NUM_THREADS", "1")
            torch.set_num_threads(max(torch.get_num_threads() // self.processes, 1))
        torch.set_default_dtype(self.dtype)
        set_seed(0)  # a script that picks a seed at random must pick the same in each trial
        settings: dict[str, Any] = {"output_dir": str(self.run_folder), "accumulation_steps": self.accumulation_steps}
        settings |= {"checkpoint_every": 1, "log_every": 1, "wandb": "disabled", "steps": self.steps}
        journal = Journal(self.folder / "journal")
        hooks.append(inspector := Inspector(self.folder, rank, settings, journal))
        when_made.append(inspector.on_players)
        journal.start()
        sys.argv = [str(script), *flags]
        sys.path.insert(0, str(script.resolve().parent))
        try:
            runpy.run_path(str(script), run_name="__main__")
        except UserError as error:
            sys.exit(f"Error: {error}")
        finally:  # a pool that the script started would be waited for, and the script's own `atexit` never runs here
            for child in psutil.Process().children(recursive=True):
                with suppress(psutil.Error):
                    child.kill()
