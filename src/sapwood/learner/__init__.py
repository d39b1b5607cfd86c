"""The learner, which computes gradients and updates the weights, in one process or sharded over several."""
