"""Time of kernel, deep and stochastic CCA, compared with cca-zoo.

Run with `python -m benchmarks.speed.nonlinear`.
"""

import logging
import runpy
import time
import tracemalloc
from functools import partial
from pathlib import Path

import numpy as np
from cca_zoo.linear import CCA
from cca_zoo.nonparametric import KCCA
from cca_zoo.stochastic import StochasticCCAEY
from scipy.stats import zscore

import covary
from benchmarks.speed.timing import prepare_run, print_row, time_call

EPOCH_COUNTS = [1, 2, 3, 4, 6, 9, 13, 20, 30, 45, 70, 100]
UNSCALED = covary.Prepare(scale=False)


def simulate_nonlinear(rng, n, p=10):
    x, y = rng.standard_normal((2, n, p))
    y[:, :3] = y[:, :3] / 2 + np.column_stack(
        [x[:, 0] ** 2, x[:, 1] * x[:, 2], np.cos(2 * x[:, 3])]
    )
    return zscore(x), zscore(y)


def compute_mean_correlation(u, v):
    return float(np.mean(zscore(u) * zscore(v)))


def benchmark_kernel(rng):
    x, y = simulate_nonlinear(rng, 4_000)
    settings = {"kernel": "rbf", "gamma": 0.05, "shrinkage": 0.001}
    covary_seconds, model = time_call(
        partial(covary.KernelCCA(3, prepare=UNSCALED, **settings).fit, x[:2000], y[:2000]), 3
    )
    peer_seconds, peer = time_call(partial(KCCA(3, **settings).fit, [x[:2000], y[:2000]]))
    metric = (
        model.score(x[2000:], y[2000:]),
        compute_mean_correlation(*peer.transform([x[2000:], y[2000:]])),
    )
    print_row(
        "Exact rbf kernel, 2,000 x 10 x 10",
        covary_seconds,
        peer_seconds,
        "{:.4f} / {:.4f}".format(*metric),
    )


def benchmark_landmarks(rng):
    x, y = simulate_nonlinear(rng, 105_000)
    tracemalloc.start()
    seconds, model = time_call(partial(covary.KernelCCA(3).fit, x[5000:], y[5000:]))
    peak, r = tracemalloc.get_traced_memory()[1] / 1e9, model.score(x[:5000], y[:5000])
    tracemalloc.stop()
    print(f"| Landmarks, n = 100,000: {peak:.2f} GB | {seconds:.3g} | | | {r:.4f} |", flush=True)


def benchmark_sample_sizes(rng):
    """Print the default fit's time on both sides of the switch to landmarks at 5,000 subjects."""
    x, y = simulate_nonlinear(rng, 35_000)
    covary.KernelCCA(3).fit(x[:100], y[:100])  # loads scikit-learn's kernels
    seconds_by_size = {}
    for n in (2_000, 4_900, 5_100, 10_000, 30_000):
        seconds_by_size[n], model = time_call(partial(covary.KernelCCA(3).fit, x[:n], y[:n]))
        r = model.score(x[30_000:], y[30_000:])
        print(f"| Kernel, {n:,} x 10 x 10 | {seconds_by_size[n]:.3g} | | | {r:.4f} |", flush=True)
    ratio = seconds_by_size[4_900] / seconds_by_size[5_100]
    print(f"| Time at 4,900 subjects over that at 5,100: {ratio:.2f} | | | | |")


def record_peer_training(
    model_class, train_tables, test_tables, modes, target_r, epochs, learning_rate
):
    """Return the held-out correlation and training seconds after each epoch, up to `target_r`.

    The networks have covary's architecture. Scoring is not timed, and the best epoch is used.
    """
    import lightning
    import torch
    from cca_zoo.deep import MultiviewDataset
    from torch import nn

    torch.manual_seed(0)
    layers = [
        (
            nn.Linear(t.shape[1], 128),
            nn.SiLU(),
            nn.Linear(128, 128),
            nn.SiLU(),
            nn.Linear(128, modes),
        )
        for t in train_tables
    ]
    model = model_class(
        modes,
        [nn.Sequential(*view_layers) for view_layers in layers],
        learning_rate=learning_rate,
    )
    history = []

    def encode_tables(tables):
        with torch.no_grad():
            return [
                net(torch.tensor(t).float()).numpy()
                for net, t in zip(model.encoders, tables, strict=True)
            ]

    class EpochRecorder(lightning.Callback):
        elapsed_seconds = 0

        def on_train_epoch_start(self, *_):
            self.start = time.perf_counter()

        def on_train_epoch_end(self, trainer, _):
            self.elapsed_seconds += time.perf_counter() - self.start
            r = compute_mean_correlation(
                *CCA(modes).fit(encode_tables(train_tables)).transform(encode_tables(test_tables))
            )
            history.append((r, self.elapsed_seconds))
            trainer.should_stop = r >= target_r

    dataset = MultiviewDataset([table.astype("f4") for table in train_tables])
    logging_options = {"logger": False, "enable_progress_bar": False, "enable_checkpointing": False}
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    trainer = lightning.Trainer(
        max_epochs=epochs,
        callbacks=[EpochRecorder()],
        enable_model_summary=False,
        **logging_options,
    )
    trainer.fit(model, torch.utils.data.DataLoader(dataset, 256, shuffle=True, drop_last=True))
    return history


def compare_deep_models(label, train_tables, test_tables, modes, epochs):
    """Time both tools until they are within 0.01 of the lower of their best correlations."""
    from cca_zoo.deep import DCCA, DCCAEY

    covary.DeepCCA(max_epochs=1).fit(*train_tables)  # loads the compiled kernels
    full_fit_seconds, model = time_call(partial(covary.DeepCCA(modes).fit, *train_tables))
    covary_r = model.score(*test_tables)
    curves = [
        record_peer_training(
            model_class, train_tables, test_tables, modes, covary_r - 0.01, epochs, learning_rate
        )
        for model_class, learning_rate in ((DCCA, 1e-3), (DCCA, 1e-2), (DCCAEY, 1e-3))
    ]
    peer_r = max(r for curve in curves for r, _ in curve)
    target_r = min(covary_r, peer_r) - 0.01
    peer_seconds = min(seconds for curve in curves for r, seconds in curve if r >= target_r)
    covary_seconds = time_to_target(
        target_r,
        (covary.DeepCCA(modes, max_epochs=epoch_count) for epoch_count in EPOCH_COUNTS),
        train_tables,
        test_tables,
    )
    print_row(
        f"{label} (whole fit {full_fit_seconds:.2g} s)",
        covary_seconds,
        peer_seconds,
        f"{covary_r:.4f} / {peer_r:.4f}",
    )


def time_to_target(target_r, models, train_tables, test_tables):
    """Return the seconds for a full fit of the first of `models` that reaches `target_r`."""
    for model in models:
        if model.fit(*train_tables).score(*test_tables) >= target_r:
            break
    return time_call(partial(model.fit, *train_tables), 2)[0]


def benchmark_deep(rng):
    x, y = simulate_nonlinear(rng, 25_000)
    compare_deep_models("Deep, 20,000 x 10 x 10", (x[5000:], y[5000:]), (x[:5000], y[:5000]), 3, 15)


def benchmark_digits(rng):
    root = Path(__file__).parents[2]
    data = runpy.run_path(root / "examples/six_views.py")["read_digits"](
        root.parent / "shared/data/mfeat"
    )
    order = rng.permutation(len(data))
    train_tables, test_tables = (
        [zscore(data.arrays[v])[rows] for v in ("fou", "kar")] for rows in np.split(order, 2)
    )
    covary_seconds, model = time_call(partial(covary.KernelCCA(10).fit, *train_tables), 2)
    peer_seconds, peer = time_call(partial(KCCA(10, kernel="rbf").fit, train_tables))
    peer_r = compute_mean_correlation(*peer.transform(test_tables))
    metric = f"{model.score(*test_tables):.4f} / {peer_r:.4f}"
    print_row("mfeat, each tool's default rbf kernel", covary_seconds, peer_seconds, metric)
    compare_deep_models("mfeat, deep", train_tables, test_tables, 10, 150)
    print(
        f"| mfeat, linear CCA | | | | {covary.CCA(10).fit(*train_tables).score(*test_tables):.4f} |"
    )


def benchmark_stochastic(rng):
    """Compare with each tool's stopping rule, and with both stopped within 0.01 of exact CCA."""
    for n, p, q, decay in (
        (50_000, 200, 150, 0.5),
        (50_000, 200, 150, 1.5),
        (20_000, 1_500, 500, 1),
    ):
        x, y = (rng.standard_normal((n + 5_000, feature_count)) for feature_count in (p, q))
        y[:, [1, 10, 50]] += x[:, [1, 10, 50]] * [1.5, 1, 0.7]
        x, y = (zscore(apply_spectrum(rng, table, decay)) for table in (x, y))
        train_tables, test_tables = [x[5000:], y[5000:]], [x[:5000], y[:5000]]

        def run_peer(train_tables=train_tables, test_tables=test_tables, **settings):
            peer = StochasticCCAEY(3, batch_size=256, random_state=0, **settings)
            seconds, _ = time_call(partial(peer.fit, train_tables))
            rotation = CCA(3).fit(
                peer.transform(train_tables)
            )  # untimed: cca-zoo fits only a subspace
            return seconds, compute_mean_correlation(
                *rotation.transform(peer.transform(test_tables))
            )

        covary_seconds, model = time_call(partial(covary.StochasticCCA(3).fit, *train_tables), 2)
        exact, (peer_seconds, r) = covary.CCA(3).fit(*train_tables), run_peer(max_iter=60)
        fraction = model.correlations_.sum() / exact.correlations_.sum()
        target_r = exact.score(*test_tables) - 0.01
        label = f"Stochastic, {n:,} x {p:,} x {q}, variances k^-{decay}"
        print_row(
            f"{label} ({fraction:.2%} of exact)",
            covary_seconds,
            peer_seconds,
            f"{model.score(*test_tables):.4f} / {r:.4f}",
        )
        peer_seconds = next(
            (
                t
                for t, r in (run_peer(max_iter=count) for count in EPOCH_COUNTS[:9])
                if r >= target_r
            ),
            np.inf,
        )
        models = (covary.StochasticCCA(3, max_passes=count) for count in [0, *EPOCH_COUNTS])
        print_row(
            "The same, to within 0.01 of the exact held-out r",
            time_to_target(target_r, models, train_tables, test_tables),
            peer_seconds,
        )


def benchmark_partial_fit(rng):
    """Print the fraction of the exact total correlation that `partial_fit` reaches in each pass."""
    for n, p, q, strength in (
        (50_000, 200, 150, 1),
        (50_000, 200, 150, 0.2),
        (20_000, 1_500, 500, 1),
    ):
        x, y = (rng.standard_normal((n, feature_count)) for feature_count in (p, q))
        y[:, [1, 10, 50]] += x[:, [1, 10, 50]] * [1.5, 1, 0.7] * strength
        x = apply_spectrum(rng, x, 1)
        y = apply_spectrum(rng, y, 1)
        model = covary.StochasticCCA(3)
        percentages = []
        exact = covary.CCA(3).fit(x, y).score(x, y)
        for _ in range(3):
            for start in range(0, n, 2_000):
                model.partial_fit(x[start : start + 2_000], y[start : start + 2_000])
            percentages.append(f"{model.score(x, y) / exact:.1%}")
        print(f"partial_fit, {n:,} x {p:,} x {q}, mean r {exact:.2f}:", *percentages, flush=True)


def apply_spectrum(rng, table, decay):
    """Return `table` with principal variances k^-decay, in random directions."""
    feature_count = table.shape[1]
    rotation = np.linalg.qr(rng.standard_normal((feature_count, feature_count)))[0]
    return table * np.arange(1, feature_count + 1) ** (-decay / 2) @ rotation


def main():
    tasks, seed = prepare_run(
        __doc__,
        "Held-out r",
        {
            "kernel": benchmark_kernel,
            "landmarks": benchmark_landmarks,
            "sizes": benchmark_sample_sizes,
            "deep": benchmark_deep,
            "digits": benchmark_digits,
            "stochastic": benchmark_stochastic,
            "passes": benchmark_partial_fit,
        },
    )
    for task in tasks:
        task(np.random.default_rng(seed))


if __name__ == "__main__":
    main()
