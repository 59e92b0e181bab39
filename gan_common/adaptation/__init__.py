"""What only domain adaptation needs: a frozen backbone's features, guessed labels, and the target's class shares."""

from typing import TYPE_CHECKING

from gan_common._internal.on_demand import on_demand

if TYPE_CHECKING:
    from gan_common.adaptation.features import feature_stream, with_features
    from gan_common.adaptation.guessing import guess_labels, with_guessed_labels
    from gan_common.adaptation.shares import ClassShares, ShareSettings
else:
    __getattr__ = on_demand(__name__)

__all__ = ["ClassShares", "ShareSettings", "feature_stream", "guess_labels", "with_features", "with_guessed_labels"]
