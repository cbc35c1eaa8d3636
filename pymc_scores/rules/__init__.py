"""Proper scoring rules. Pass an instance, or a rule's name, as ``rule=``.

A scoring rule S(y, Q) is the loss of the forecast distribution Q when y is observed. It is *proper* if no forecast has
a lower expected loss than the true distribution. It is *local* if it reads the density only at and near y, and does not
need its normalising constant.

To read the code, start with `base.py`. `continuous.py`, `weighted.py` and `counts.py` hold the local rules, and
`normalised.py` those that need the constant. `choice.py` turns a name into a rule.
"""

from pymc_scores.rules.base import DerivativeRule, RatioRule, Rule
from pymc_scores.rules.conditional import Conditional
from pymc_scores.rules.continuous import Hyvarinen, KeyLocal, LogCosh
from pymc_scores.rules.counts import CentralDifference, ForwardDifference, Root
from pymc_scores.rules.normalised import Brier, Log, Tsallis
from pymc_scores.rules.weighted import Weighted

__all__ = [
    "Brier",
    "CentralDifference",
    "Conditional",
    "DerivativeRule",
    "ForwardDifference",
    "Hyvarinen",
    "KeyLocal",
    "Log",
    "LogCosh",
    "RatioRule",
    "Root",
    "Rule",
    "Tsallis",
    "Weighted",
]
