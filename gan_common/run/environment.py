"""What a run was made with: the versions of its libraries, and the machine."""

import os
import platform
import shutil
import subprocess
from collections.abc import Iterator
from contextlib import suppress
from importlib import metadata
from pathlib import Path

import psutil
import torch

from gan_common._internal.files import cache_folder
from gan_common._internal.machine import cores, nvidia_gpus, require_kernels, why_no_gpu
from gan_common._internal.messages import first_line
from gan_common._internal.precision import best_low_precision
from gan_common._internal.private_names import cpu_has_bf16
from gan_common.models.backbones import DinoFeatures, cached_weights
from gan_common.run.wandb_log import chosen_mode, is_logged_in

_PACKAGES = (
    "gan-common", "torch", "torchvision", "accelerate", "datasets", "huggingface-hub", "torch-fidelity", "wandb",
    "numpy", "pillow",
)  # fmt: skip

Facts = Iterator[tuple[str, object]]

# By name, because others with these prefixes hold keys and tokens.
_VARIABLES = (
    "ACCELERATE_MIXED_PRECISION", "ACCELERATE_USE_CPU", "CUDA_VISIBLE_DEVICES", "GAN_COMMON_CACHE", "HF_HOME",
    "HF_HUB_OFFLINE", "OMP_NUM_THREADS", "SLURM_JOB_ID", "SLURM_STEP_NUM_TASKS", "TORCH_HOME", "WANDB_MODE",
    "WANDB_RESUME", "WANDB_RUN_ID", "WORLD_SIZE",
)  # fmt: skip


def versions() -> dict[str, str]:
    found = {"python": platform.python_version()}
    for package in _PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            found[package] = metadata.version(package)
    return found


def git_commit(script: Path) -> str | None:
    """Of the repository that the script is in, with -dirty if tracked files have changed."""
    command = ["git", "-C", str(script.parent), "describe", "--always", "--dirty", "--abbrev=64", "--exclude=*"]
    try:
        return subprocess.run(command, capture_output=True, text=True, check=True, timeout=10).stdout.strip()
    except (OSError, subprocess.SubprocessError):
        return None


def describe_machine() -> str:
    """Versions, devices, precisions, caches and W&B's state, as text for a bug report."""
    lines = []
    parts = {"Versions": _versions, "Devices": _devices, "Caches": _caches, "W&B": _wandb, "Launch": _launch}
    for title, facts in parts.items():
        lines.append(title)
        try:
            for name, value in facts():
                lines.append(f"  {name:<21} {value}".replace("\n", "\n" + 24 * " "))
        except Exception as error:  # a broken machine is what this is for
            lines.append(f"  {type(error).__name__}: {first_line(error)}")
    return "\n".join(lines).replace(f"{Path.home()}{os.sep}", f"~{os.sep}")


def _versions() -> Facts:
    yield "system", platform.platform()
    yield from versions().items()
    for name in ("safetensors", "tyro", "timm", "transformers"):
        yield name, next((each.version for each in metadata.distributions(name=name)), "not installed")
    yield "commit", git_commit(Path(__file__)) or "not a clone"


def _devices() -> Facts:
    memory = psutil.virtual_memory().total / 1e9
    yield "CPU", f"{cores()} cores, {torch.backends.cpu.get_cpu_capability()}, {memory:.0f} GB"
    cards, driver = nvidia_gpus()
    yield "NVIDIA's driver", f"{driver}, with {', '.join(cards)}" if cards else driver or "none"
    yield "torch's CUDA", torch.version.cuda or "none"
    device = torch.accelerator.current_accelerator(check_available=True)
    yield "runs use", device.type if device else f"cpu. {why_no_gpu() or 'No GPU is visible.'}"
    for index in range(torch.cuda.device_count() if device and device.type == "cuda" else 0):
        card = torch.cuda.get_device_properties(index)
        yield f"cuda:{index}", f"{card.name}, sm_{card.major}{card.minor}, {card.total_memory / 1e9:.0f} GB"
        require_kernels(torch.device("cuda", index))
    if device is None:
        has_bf16 = cpu_has_bf16()
        yield "--mixed-precision", f"no, or {'bf16' if has_bf16 else 'emulated bf16'}, or fp16, which most CPUs emulate"
    else:
        is_emulated = best_low_precision() == "fp16"
        yield "--mixed-precision", "no or fp16; bf16 is emulated" if is_emulated else "no, bf16 or fp16"


def _caches() -> Facts:
    from huggingface_hub import constants

    for name in ("images", "features"):
        folder = cache_folder(name)
        used = sum(each.stat().st_size for each in folder.rglob("*") if each.is_file())
        access = "" if os.access(folder, os.W_OK) else ", read-only"
        yield name, f"{folder}: {used / 1e9:.1f} GB used, {shutil.disk_usage(folder).free / 1e9:.0f} GB free{access}"
    yield "the Hub's", constants.HF_HUB_CACHE
    for name, repository in {"ResNet-18": "timm/resnet18.a1_in1k", "DINOv2": DinoFeatures.REPOSITORY}.items():
        yield f"{name}'s weights", "downloaded" if cached_weights(repository) else "not downloaded"
    inception = Path(torch.hub.get_dir(), "checkpoints").glob("weights-inception-*.pth")
    yield "Inception's weights", next(inception, "not downloaded")


def _wandb() -> Facts:
    mode, has_key = chosen_mode("auto"), is_logged_in()
    yield "logged in", "yes" if has_key else "no"
    if mode not in ("offline", "disabled"):
        mode = "online" if has_key else "offline"
    yield "--wandb auto", mode


def _launch() -> Facts:
    from accelerate.commands.config.config_args import default_config_file

    file = Path(default_config_file)
    yield "accelerate config", f"{file}\n{file.read_text().strip()}" if file.exists() else "none"
    yield from ((name, repr(os.environ[name])) for name in _VARIABLES if name in os.environ)
