"""Runs learners and rollouts in Ray actors, for a recipe with `[cluster]`.

The *launcher* is the process that called `train`. It keeps the training loop, the data and the ledger.
A *worker* is a Ray actor that is a learner, a rollout worker, or both on one device. The recipe and the
messages call a worker that only does rollouts a *sampler*.

On the launcher, `start.start_workers` brings the workers up. The training loop then uses `ClusterLearner`,
`ClusterSamplers` and `ClusterPlayer` as it uses their counterparts in one process.
On a worker, every call arrives at `worker.Worker`.
"""
