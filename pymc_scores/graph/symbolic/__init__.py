"""The score of a given density as a graph in its parameters, and the models that hold such scores."""
