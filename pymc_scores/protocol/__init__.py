"""What all the compared models share: the steps, their orders, the start and the weights."""
