"""Reading PyMC models: frozen into `Factors` for prediction, and live for estimation."""
