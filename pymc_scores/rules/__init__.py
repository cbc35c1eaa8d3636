"""Proper scoring rules. Pass an instance, or a rule's name, as ``rule=``.

To read the code, start with `base.py`. `continuous.py` and `counts.py` hold the local rules, and `normalised.py` those
that need a density's constant.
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
