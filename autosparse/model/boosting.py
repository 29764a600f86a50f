"""XGBoost, imported so that the user's `random` is left as it was.

It imports scikit-learn if that is installed, and with it `rich.style`, which draws a number as it loads.
"""

import random

_state = random.getstate()
import rich.style  # noqa: E402, F401

random.setstate(_state)
import xgboost  # noqa: E402

__all__ = ["xgboost"]
