"""Why granite-4.0-350m falls into one behaviour at the default learning rate. Each arm changes one suspect.

python collapse.py    one seed, on the validation tickets of `routing`
"""

from statistics import fmean

from runs import MODELS, TUNING_SEED, train
from tasks import routing

ARMS = {
    "the defaults": {},
    "float32": {"precision": "float32"},
    "centred advantages": {"algorithm": {"advantage": "centred"}},
    "a warm-up of 5 steps": {"optimizer": {"warmup_steps": 5}},
    "a quarter of the rate": {"optimizer": {"lr": 5e-5}},
}

if __name__ == "__main__":
    for name, arm in ARMS.items():
        settings = {"model": MODELS["granite"], "seed": TUNING_SEED, "steps": 9}
        run = train(f"collapse {name}", routing("validation"), settings, arm)
        kl = [step["update_kl"] and round(step["update_kl"], 2) for step in run.steps]
        signal = fmean(step["signal"] for step in run.steps[-3:])
        gap = run.steps[0]["logprob_gap"]
        print(f"{name}: score {run.last_score:.2f}, last signal {signal:.2f}, gap {gap:.1g}, update_kl {kl}")
