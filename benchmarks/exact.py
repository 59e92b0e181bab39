"""Train the default DCGAN with --exact on several layouts, and hash its state, exports, losses and scores on each.

    python benchmarks/exact.py [--steps 1000]

The last run starts on two processes, is killed with SIGKILL after its first checkpoint, and continues on one.
"""

import hashlib
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
import tyro
from interleaved import ROOT, stop
from safetensors.numpy import load_file

LAYOUTS = [(1, 1), (1, 4), (2, 1), (3, 2)]  # processes, accumulation steps


def start(run: Path, steps: int, processes: int, accumulation: int) -> psutil.Popen:
    config = ROOT / "accelerate_configs" / ("cpu.yaml" if processes == 1 else "cpu_2_processes.yaml")
    launcher = ["-m", "accelerate.commands.launch", f"--config_file={config}", f"--num_processes={processes}"]
    flags = f"--exact --steps {steps} --checkpoint-every {steps // 2} --accumulation-steps {accumulation}"
    command = [sys.executable, *launcher, ROOT / "scripts" / "train_dcgan.py", *flags.split(), "--wandb=disabled"]
    with run.with_suffix(".log").open("a") as log:
        return psutil.Popen([*command, "--output-dir", run], stdout=log, stderr=subprocess.STDOUT)


def kill_after_the_first_checkpoint(process: psutil.Popen, run: Path) -> int:
    """The last step that it logged."""
    while process.poll() is None and not any(run.glob("checkpoints/step-*.safetensors")):
        time.sleep(0.1)
    saved = rows(run)[-1]["step"]
    while process.poll() is None and rows(run)[-1]["step"] == saved:  # so that some steps are lost and done again
        time.sleep(0.1)
    stop(process)
    return rows(run)[-1]["step"]


def rows(run: Path) -> list[dict]:
    lines = (run / "metrics.jsonl").read_text().split("\n")[:-1]  # the last may be half written
    return [{key: value for key, value in json.loads(line).items() if not key.startswith("perf/")} for line in lines]


def finish(name: str, process: psutil.Popen, run: Path) -> str:
    if process.wait():
        sys.exit(run.with_suffix(".log").read_text())
    digest = hashlib.sha256(json.dumps(rows(run), sort_keys=True).encode())
    for file in [max(run.glob("checkpoints/step-*")), *sorted(run.glob("export/**/model.safetensors"))]:
        for _, values in sorted(load_file(file).items()):
            digest.update(values.tobytes())
    print(f"{name:<36}{digest.hexdigest()[:16]}  distance {rows(run)[-1]['eval/fd_resnet18']!r}", flush=True)
    return digest.hexdigest()


def main(steps: int = 1000) -> None:
    hashes = set()
    with tempfile.TemporaryDirectory() as scratch:
        for processes, accumulation in LAYOUTS:
            run = Path(scratch, f"{processes}x{accumulation}")
            hashes.add(finish(run.name, start(run, steps, processes, accumulation), run))
        run = Path(scratch, "killed")
        reached = kill_after_the_first_checkpoint(start(run, steps, 2, 2), run)
        if (run / "export" / "model.safetensors").exists():
            sys.exit("The run finished before it could be killed. Pass more --steps.")
        hashes.add(finish(f"2x2, killed after {reached}, then 1x1", start(run, steps, 1, 1), run))
    print("All five are equal, bit for bit." if len(hashes) == 1 else "THEY DIFFER.")
    sys.exit(len(hashes) != 1)


if __name__ == "__main__":
    tyro.cli(main)
