"""Tune a model with Optuna, with each trial a Giveway job and four of them at a time.

Run it with: python tune_optuna.py
"""

from concurrent.futures import FIRST_COMPLETED, wait

import numpy as np
import optuna

from giveway import jobs

TRIALS = 12
AT_ONCE = 4


def train(rate, decay):
    """Fit a line to invented data, and return the loss on the rows that were held out."""
    random = np.random.default_rng(0)
    inputs = random.normal(size=(200, 8))
    targets = inputs.sum(axis=1) + random.normal(scale=0.1, size=200)
    weights = np.zeros(8)
    for row, target in zip(inputs[:150], targets[:150], strict=True):
        weights -= rate * ((row @ weights - target) * row + decay * weights)
    return float(np.mean((inputs[150:] @ weights - targets[150:]) ** 2))


study = optuna.create_study(direction="minimize")
running = {}
with jobs.Executor(gpus=1, tier="experiment") as pool:
    while running or len(study.trials) < TRIALS:
        # A trial is chosen only when there is room for it, so that it learns from those before.
        while len(running) < AT_ONCE and len(study.trials) < TRIALS:
            trial = study.ask()
            rate = trial.suggest_float("rate", 1e-3, 0.1, log=True)
            decay = trial.suggest_float("decay", 1e-5, 0.1, log=True)
            running[pool.submit(train, rate, decay)] = trial
        for future in wait(running, return_when=FIRST_COMPLETED).done:
            trial = running.pop(future)
            if error := future.exception():
                print(f"trial {trial.number} failed: {error!r}")
                study.tell(trial, state=optuna.trial.TrialState.FAIL)
            else:
                print(f"trial {trial.number} was job {future.job.id}: loss {future.result():.4f}")
                study.tell(trial, future.result())

print(f"best loss {study.best_value:.4f} with {study.best_params}")
