"""Running a PyTensor graph on a batch of inputs."""
