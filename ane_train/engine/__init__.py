"""Loss and gradients for one batch: the classifier, the backward pass and the loss scales."""
