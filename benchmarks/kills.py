"""Kill runs with SIGKILL at random moments, continue each, and compare it bit for bit with a run that was left alone.

    python benchmarks/kills.py [--kills 30]

The kills go round the three scripts on one process, and every fifth hits the DCGAN on two. A checkpoint is saved at
every step, so that many land in a save.
"""

import json
import random
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil
import tyro

ROOT = Path(__file__).parent.parent
FLAGS = "--width 8 --batch-size 16 --steps 40 --log-every 1 --checkpoint-every 1 --eval-every 0 --wandb disabled"
RECIPES = [("dcgan", 1), ("cgan", 1), ("domain_adaptation", 1), ("cgan", 1), ("dcgan", 2)]


def start(script: str, processes: int, run: Path) -> tuple[psutil.Popen, float]:
    """A running command, and the time at which it said that its run folder is ready."""
    launcher = ["-m", "accelerate.commands.launch", "--config_file", ROOT / "accelerate_configs/cpu_2_processes.yaml"]
    command = [sys.executable, *launcher * (processes > 1), ROOT / f"scripts/train_{script}.py", *FLAGS.split()]
    process = psutil.Popen([*command, "--output-dir", run], stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    for line in process.stdout:
        if line.startswith("Run folder"):
            break
    return process, time.perf_counter()


def finish(script: str, processes: int, run: Path) -> float:
    """Seconds from the first step to the export."""
    process, started = start(script, processes, run)
    any(line.startswith("Finished") for line in process.stdout)
    seconds = time.perf_counter() - started
    output = process.communicate()[0]
    if process.returncode:
        sys.exit(output)
    return seconds


def outcome(run: Path) -> object:
    rows = [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]
    logged = [{key: value for key, value in row.items() if not key.startswith("perf/")} for row in rows]
    return (run / "export/model.safetensors").read_bytes(), logged


def main(kills: int = 30, seed: int = 0) -> None:
    rng, same = random.Random(seed), 0
    with tempfile.TemporaryDirectory() as scratch:
        seconds = {recipe: finish(*recipe, Path(scratch, str(recipe))) for recipe in dict.fromkeys(RECIPES)}
        for number in range(kills):
            recipe, run = RECIPES[number % len(RECIPES)], Path(scratch, str(number))
            process, _ = start(*recipe, run)
            time.sleep(rng.uniform(0, seconds[recipe]))
            for member in [*process.children(recursive=True), process]:
                with suppress(psutil.NoSuchProcess):
                    member.kill()
            process.communicate()
            saved = max((int(path.stem[5:]) for path in run.glob("checkpoints/step-*")), default=0)
            in_a_save = any(run.rglob("*.partial"))
            finish(*recipe, run)
            is_same = outcome(run) == outcome(Path(scratch, str(recipe)))
            same += is_same
            moment = f"after step {saved}, in a save" if in_a_save else f"after step {saved}"
            print(f"{recipe}: killed {moment}: {'same' if is_same else 'DIFFERENT'}", flush=True)
    print(f"{same} of {kills} ended with the weights and the metrics of the uninterrupted run")
    sys.exit(same != kills)


if __name__ == "__main__":
    tyro.cli(main)
