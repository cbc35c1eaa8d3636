"""Which terms matter: the Bayes factors of all the sub-models of one model."""
