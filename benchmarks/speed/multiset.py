"""Time of the methods for many views, compared with cca-zoo.

Run with `python -m benchmarks.speed.multiset`.
"""

from functools import partial

import numpy as np
from cca_zoo.linear import MCCA, TCCA
from cca_zoo.model_selection import permutation_test_significance
from cca_zoo.probabilistic import GFA
from scipy.stats import zscore

import covary
from benchmarks.speed.timing import prepare_run, print_row, time_call


def simulate_study(rng, n, feature_counts, shared=3, strength=0.2, private=0):
    """Return the same z-scored tables as arrays for cca-zoo and as `Views` for covary."""
    sources, tables = rng.exponential(size=(n, shared)), []
    for feature_count in feature_counts:
        values = np.hstack([sources, rng.standard_normal((n, private))])
        noise = rng.standard_normal((n, feature_count))
        tables.append(
            zscore(
                strength * values @ rng.standard_normal((values.shape[1], feature_count)) + noise
            )
        )
    return tables, covary.Views({f"v{k}": values for k, values in enumerate(tables)})


def format_maxvar_criteria(scores):
    """Format MAXVAR's criterion for each mode, from `scores` of shape views x subjects x modes."""
    modes = np.transpose(scores, (2, 0, 1))
    return " ".join(f"{np.linalg.eigvalsh(np.corrcoef(values))[-1]:.4f}" for values in modes)


def benchmark_maxvar(rng):
    tables, data = simulate_study(rng, 10_000, [64] * 20, shared=5)
    for modes in (1, 5):
        model = covary.MultisetCCA(modes, criterion="maxvar")
        covary_seconds, _ = time_call(partial(model.fit, data), 7)
        peers = [MCCA(modes, pca=pca) for pca in (True, False)]
        peer_seconds = min(time_call(partial(peer.fit, tables), 5)[0] for peer in peers)
        variates = [values.to_numpy() for values in model.variates(data).values()]
        metric = " / ".join(map(format_maxvar_criteria, (variates, peers[1].transform(tables))))
        print_row(
            f"MAXVAR, 20 views of 10,000 x 64, {modes} modes", covary_seconds, peer_seconds, metric
        )


def benchmark_permutations(rng):
    for n, feature_counts in ((500, (20, 15, 10)), (2_000, (68, 30, 11)), (9_191, (68, 40, 11))):
        tables, data = simulate_study(rng, n, feature_counts)
        test = partial(covary.permutation_test, covary.MultisetCCA(), data, random_state=0)
        peer = partial(permutation_test_significance, MCCA(pca=False), tables, 200, 0)
        permutation_test_significance(MCCA(), tables, 4, 0, 2)  # starts its processes
        peer_seconds = min(time_call(partial(peer, n_jobs))[0] for n_jobs in (1, 2)) / 200
        covary_seconds = time_call(partial(test, n_resamples=5_000), 2)[0] / 5_000
        print_row(
            f"One permutation, {n:,} x {' x '.join(map(str, feature_counts))}",
            covary_seconds,
            peer_seconds,
        )


def benchmark_bayesian(rng):
    """Compare by held-out prediction of the narrow view, because cca-zoo reports no ELBO."""
    tables, data = simulate_study(rng, 1_300, (2_000, 50), 2, 0.3, private=1)
    train_tables, (x, y) = [values[:300] for values in tables], (values[300:] for values in tables)
    model = covary.BayesianCCA(max_factors=10, starts=3, prepare=covary.Prepare(scale=False))
    covary_seconds, _ = time_call(partial(model.fit, data[:300]), 3)
    peer_seconds, peers = time_call(
        lambda: [GFA(10, random_state=seed).fit(train_tables) for seed in range(3)]
    )
    errors = []
    for peer in peers:
        (wx, wy), noise = peer.weights_, peer.posterior_samples_["noise_sd_0"].mean() ** 2
        z = (
            (x - train_tables[0].mean(axis=0))
            @ wx
            @ np.linalg.inv(wx.T @ wx + noise * np.eye(len(wx.T)))
        )
        errors.append(np.mean((y - train_tables[1].mean(axis=0) - z @ wy.T) ** 2))
    metric = (
        f"Prediction error {np.mean((y - model.predict(data[300:])) ** 2):.4f} / {min(errors):.4f}"
    )
    print_row("Bayesian, 300 x 2,000 x 50, 3 starts", covary_seconds, peer_seconds, metric)


def benchmark_higher_order(rng):
    tables, data = simulate_study(rng, 2_000, (60, 50, 40))
    covary_seconds, model = time_call(partial(covary.HigherOrderCCA().fit, data), 3)
    peer_seconds, peer = time_call(partial(TCCA(random_state=0).fit, tables), 3)
    moment = abs(
        np.prod([zscore(values, ddof=1) for values in peer.transform(tables)], axis=0).sum()
    )
    metric = f"{model.objective_[0]:.4f} / {moment / (len(data) - 1):.4f}"
    print_row("Higher-order, 2,000 x 60 x 50 x 40", covary_seconds, peer_seconds, metric)


def main():
    tasks, seed = prepare_run(
        __doc__,
        "Objective",
        {
            "maxvar": benchmark_maxvar,
            "permutations": benchmark_permutations,
            "bayesian": benchmark_bayesian,
            "higher_order": benchmark_higher_order,
        },
    )
    for task in tasks:
        task(np.random.default_rng(seed))


if __name__ == "__main__":
    main()
