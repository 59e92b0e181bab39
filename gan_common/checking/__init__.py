"""Checking that an edited script still gives the same run on any layout, and when it is stopped and continued."""

from gan_common.checking.check import check_layout

__all__ = ["check_layout"]
