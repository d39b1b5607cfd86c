"""MaxRL (Tajwar et al. 2026): DAPO with advantages that are divided by the group's success rate.

That follows the gradient of the log of each task's success rate, so a task that is seldom solved is not given
up for the sake of easier ones that look like it.
"""

from sapwood.algorithms.dapo import Dapo


class MaxRl(Dapo):
    default_advantage = "mean"
