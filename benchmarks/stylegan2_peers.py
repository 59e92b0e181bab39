"""Our StyleGAN2 beside clones of rosinality/stylegan2-pytorch and NVlabs/stylegan2-ada-pytorch, which it imports.

    python benchmarks/stylegan2_peers.py agreement ROSINALITY NVIDIA
    python benchmarks/stylegan2_peers.py record ROSINALITY NVIDIA tests/stylegan2_files
    python benchmarks/stylegan2_peers.py step ours|nvidia NVIDIA

`agreement` gives their networks random weights, converts those as --init-from does, and compares outputs. `record`
saves tiny networks with their outputs, for the tests. `step` times the turns of step 2, at 256 px on a batch of 2.
"""

import importlib
import resource
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from typing import Any
from unittest.mock import Mock, patch

import torch
from safetensors.torch import save_file
from torch import Tensor, nn

from gan_common.models import NetworkSettings, build_networks
from gan_common.models.stylegan2_files import from_other_code, sizes_of
from gan_common.run import Run, parse_settings
from gan_common.training import Player

Tensors = dict[str, Tensor]


def imported(clone: str, module: str) -> Any:
    """On a CPU both peers use plain PyTorch, so their CUDA kernels need no compiling."""
    sys.path.insert(0, clone)
    sys.modules["torch.utils.cpp_extension"] = Mock()
    return importlib.import_module(module)


@torch.no_grad()
def randomised(network: nn.Module) -> nn.Module:
    """Biases and noise strengths start as constants, which would hide a mistake in them."""
    for parameter in network.parameters():
        parameter.add_(0.3 * torch.randn(parameter.shape))
    return network.eval().requires_grad_(False)


def of_rosinality(clone: str, side: int, latent_dim: int, most_channels: int, rows: int) -> tuple[Tensors, Tensors]:
    """Their weights, and some inputs with their outputs."""
    names = vars(imported(clone, "model"))
    exec(Path(clone, "model.py").read_text().replace(": 512,", f": {most_channels},"), names)  # it has no such option
    G, D = randomised(names["Generator"](side, latent_dim, 8, 1)), randomised(names["Discriminator"](side, 1))
    z = torch.randn(rows, latent_dim)
    images = G([z], randomize_noise=False)[0]
    return nn.ModuleDict({"g_ema": G, "d": D}).state_dict(), {"z": z, "images": images, "logits": D(images).flatten()}


def nvidia_networks(clone: str, side: int, latent_dim: int, most_channels: int, classes: int) -> tuple[Any, Any]:
    """As their training script builds them, in float32."""
    networks = imported(clone, "training.networks")
    base = 16384 if side >= 64 else side * most_channels // 2
    sizes = {"channel_base": base, "channel_max": most_channels, "conv_clamp": 256}
    G = networks.Generator(latent_dim, classes, latent_dim, side, 3, synthesis_kwargs=sizes)
    return G, networks.Discriminator(classes, side, 3, **sizes)


def of_nvidia(
    clone: str, side: int, latent_dim: int, most_channels: int, rows: int, classes: int = 0
) -> tuple[Tensors, Tensors]:
    G, D = map(randomised, nvidia_networks(clone, side, latent_dim, most_channels, classes))
    seen = {"z": torch.randn(rows, latent_dim)}
    one_hot = None
    if classes:
        seen["labels"] = torch.arange(rows) % classes
        one_hot = nn.functional.one_hot(seen["labels"], classes)
    images = G(seen["z"], one_hot, noise_mode="const")
    seen |= {"images": images, "logits": D(images, one_hot).flatten()}
    return nn.ModuleDict({"G_ema": G, "D": D}).state_dict(), seen


@torch.no_grad()
def compare(title: str, weights: Tensors, seen: Tensors) -> None:
    tensors, settings = from_other_code(weights) or ({}, {})
    sizes = (sizes_of(tensors) or {}) | settings
    labels = [seen["labels"]] if "labels" in seen else []
    classes = [str(label) for array in labels for label in range(int(array.max()) + 1)]
    channels = sizes.pop("channels")
    G, D = build_networks(NetworkSettings(**sizes), channels, classes=classes)
    nn.ModuleDict({"G": G, "D": D}).eval().load_state_dict(tensors)
    for name, ours in {"images": G(seen["z"], *labels), "logits": D(seen["images"], *labels)}.items():
        gap, largest = (ours - seen[name]).abs().max(), seen[name].abs().max()
        print(f"{title}: {name} differ by at most {gap:.1e}, where they reach {largest:.2g}", flush=True)


def agreement(rosinality: str, nvidia: str) -> None:
    compare("rosinality, 256 px", *of_rosinality(rosinality, 256, 512, 512, rows=2))
    compare("NVIDIA, 256 px", *of_nvidia(nvidia, 256, 512, 512, rows=2))
    compare("NVIDIA, 32 px, 3 classes", *of_nvidia(nvidia, 32, 512, 128, rows=4, classes=3))
    compare("NVIDIA, 1,024 px, at most 32 channels", *of_nvidia(nvidia, 1024, 512, 32, rows=1))


def record(rosinality: str, nvidia: str, folder: str) -> None:
    recorded = {
        "rosinality": of_rosinality(rosinality, 16, 5, 4, rows=4),
        "nvidia": of_nvidia(nvidia, 16, 5, 4, rows=4),
        "nvidia-classes": of_nvidia(nvidia, 16, 5, 4, rows=4, classes=3),
    }
    for name, (weights, seen) in recorded.items():
        tensors = weights | {f"seen.{key}": tensor for key, tensor in seen.items()}
        save_file({key: tensor.contiguous() for key, tensor in tensors.items()}, Path(folder, f"{name}.safetensors"))


@contextmanager
def timed(seconds: list[float]) -> Iterator[None]:
    start = time.process_time()
    yield
    seconds.append(time.process_time() - start)


def our_step() -> list[float]:
    """The script itself, up to the end of its second step."""
    script = imported(str(Path(__file__).parents[1] / "scripts"), "train_dcgan")
    turn, seconds = Player.turn, list[float]()

    @contextmanager
    def timed_turn(*args: Any) -> Iterator[Any]:
        with timed(seconds), turn(*args) as micro_batches:
            yield micro_batches

    flags = "--preset stylegan2 --batch-size 2 --steps 2 --penalty-every 2"
    flags += " --path-length-every 2 --eval-every 0 --sample-every 0 --checkpoint-every 0 --wandb disabled"
    with tempfile.TemporaryDirectory() as folder, redirect_stdout(None):
        settings = parse_settings(script.Settings, script.PRESETS, flags.split(), output_dir=folder)
        with patch.object(Player, "turn", timed_turn), patch.object(Run, "finish"):
            script.main(settings)
    return seconds


def nvidias_step(clone: str) -> list[float]:
    """Their networks and their loss, without augmentation or an average of G."""
    G, D = nvidia_networks(clone, 256, 512, 512, classes=0)
    loss = imported(clone, "training.loss").StyleGAN2Loss(torch.device("cpu"), G.mapping, G.synthesis, D)
    optimizers = {network: torch.optim.Adam(network.parameters(), betas=(0.0, 0.99)) for network in (G, D)}
    real, no_labels, seconds = torch.randn(2, 3, 256, 256), torch.zeros(2, 0), list[float]()
    for phase in ["Dmain", "Gmain", "Dmain", "Gmain", "Dreg", "Greg"]:
        network, other = (D, G) if phase.startswith("D") else (G, D)
        with timed(seconds):
            network.requires_grad_(True)
            other.requires_grad_(False)
            loss.accumulate_gradients(phase, real, no_labels, torch.randn(2, 512), no_labels, sync=True, gain=1)
            optimizers[network].step()
            network.zero_grad()
    return seconds


def step(whose: str, nvidia: str) -> None:
    *_, d, g, r1, path = our_step() if whose == "ours" else nvidias_step(nvidia)
    gigabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
    print(f"{whose}: D and G {d + g:.1f} s, R1 {r1:.1f} s, path length {path:.1f} s of processor time")
    print(f"a mean step {d + g + r1 / 16 + path / 4:.1f} s; peak resident memory {gigabytes:.1f} GB")


if __name__ == "__main__":
    torch.manual_seed(0)
    match sys.argv[1:]:
        case ["agreement", rosinality, nvidia]:
            agreement(rosinality, nvidia)
        case ["record", rosinality, nvidia, folder]:
            record(rosinality, nvidia, folder)
        case ["step", "ours" | "nvidia" as whose, nvidia]:
            step(whose, nvidia)
        case _:
            sys.exit(__doc__)
