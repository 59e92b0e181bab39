"""What two-network training must get right, behind scripts that keep their loop in view.

The public interface is what the `__all__` of this package and of its subpackages lists.
"""

import os
from typing import TYPE_CHECKING

from gan_common._internal.on_demand import on_demand

if TYPE_CHECKING:
    from gan_common._internal.exiting import plain_errors
    from gan_common._internal.files import write_atomically
    from gan_common._internal.messages import UserError, say, warn
else:
    __getattr__ = on_demand(__name__)

__all__ = ["UserError", "plain_errors", "say", "warn", "write_atomically"]

# Both libraries report to their makers unless told otherwise, and must be told before they start.
os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
