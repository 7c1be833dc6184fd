"""Find the evoked response that 20 people have in common, with each person's EEG as a view.

    python examples/subjects_as_views.py eegdata.npz

The file has `voltage`, subjects x trials x channels x samples, from the UCI EEG Database
(H. Begleiter). Rows are time points here. They are not exchangeable, so a permutation test and
random splits would both mislead; the modes are checked in other trials instead.
"""

import sys
from itertools import combinations

import numpy as np
import pandas as pd

import covary

MODELS = {
    criterion: covary.MultisetCCA(3, criterion=criterion, shrinkage=0.5)
    for criterion in ("sumcor", "ssqcor", "maxvar")
}


def read_voltage(file):
    """Return the voltages, without the channels that are constant in any trial."""
    voltage = np.load(file)["voltage"]
    return voltage[:, :, np.ptp(voltage, axis=-1).all(axis=(0, 1))]


def average_trials(voltage, trials):
    """Return each subject's mean over `trials` as a view of samples x channels."""
    means = voltage[:, trials].mean(axis=1, dtype=float)
    return covary.Views({f"subject {k}": evoked.T for k, evoked in enumerate(means, 1)})


def compute_channel_correlations(data):
    """Return each channel's mean correlation over all pairs of subjects."""
    pairs = combinations([data[view] for view in data.names], 2)
    return pd.concat([a.corrwith(b) for a, b in pairs], axis=1).mean(axis=1).to_numpy()


def compare_models(voltage):
    """Return the mean correlations between subjects in the training and held-out trials."""
    train_data, test_data = average_trials(voltage, [0, 1, 2]), average_trials(voltage, [3, 4])
    correlations = {}
    for name, model in MODELS.items():
        correlations[name, "training trials"] = model.fit(train_data).correlations_
        correlations[name, "held-out trials"] = model.correlate(test_data)
    train_r, test_r = (compute_channel_correlations(data) for data in (train_data, test_data))
    best = np.argsort(-train_r)[:3]
    correlations["best channels", "training trials"] = train_r[best]
    correlations["best channels", "held-out trials"] = test_r[best]
    return pd.DataFrame(correlations, pd.RangeIndex(1, 4, name="mode")).T


if __name__ == "__main__":
    print(compare_models(read_voltage(sys.argv[1])).round(2))
