"""An example, run by ``python -m pymc_scores``: does the noise in Engel's food expenditure data grow with income?

All the priors are improper, so an ordinary Bayes factor would be undefined. `select` compares the models all the same.
"""

from importlib.resources import files

import numpy as np
import pandas as pd
import pymc as pm

import pymc_scores as pms


def engel_models() -> dict[str, pm.Model]:
    """Three Normal regressions of a household's food expenditure on its income, by name."""
    with (files("pymc_scores") / "data" / "engel.csv").open() as table:
        data = pd.read_csv(table, comment="#")
    income = data["income"].to_numpy() / 1000

    def model(mean_grows: bool, noise_grows: bool) -> pm.Model:
        with pm.Model() as built:
            intercept = pm.Flat("intercept")
            income_effect = pm.Flat("slope") * income if mean_grows else 0
            sigma = pm.math.exp(pm.Flat("log_sigma"))
            relative_noise = income if noise_grows else np.ones_like(income)
            pm.Normal("food", intercept + income_effect, sigma * relative_noise, observed=data["foodexp"])
        return built

    return {
        "no effect of income": model(mean_grows=False, noise_grows=False),
        "constant noise": model(mean_grows=True, noise_grows=False),
        "noise grows with income": model(mean_grows=True, noise_grows=True),
    }


def main() -> None:
    print("Food expenditure in 235 households (Engel 1857)\n")
    print(pms.select(engel_models(), random_seed=1))


if __name__ == "__main__":
    main()
