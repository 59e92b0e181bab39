"""Copy a training script out of the installed package, as a template.

python -m gan_common.scripts.copy_script train_minimal my_gan.py
"""

from pathlib import Path
from typing import Literal

import tyro

from gan_common import UserError, plain_errors

Template = Literal[
    "train_minimal",
    "train_dcgan",
    "train_cgan",
    "train_pix2pix",
    "train_cyclegan",
    "train_autoencoder",
    "train_domain_adaptation",
]


def main(name: Template, to: Path = Path(), /) -> None:
    """Copy a training script, to edit it.

    Args:
        name: The script.
        to: A new .py file, or a folder to put it in.
    """
    script = Path(__file__).with_name(f"{name}.py")
    copy = to if to.suffix == ".py" else to / script.name
    try:
        copy.parent.mkdir(parents=True, exist_ok=True)
        with copy.open("xb") as file:
            file.write(script.read_bytes())
    except OSError as error:
        raise UserError(f"Can't write {copy}: {error.strerror}. Give another path after the script's name.") from error
    print(f"Wrote {copy}. Train with: accelerate launch {copy}")


if __name__ == "__main__":
    with plain_errors():
        tyro.cli(main)
