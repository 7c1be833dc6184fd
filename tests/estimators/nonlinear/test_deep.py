"""Deep CCA on planted links. Custom networks and reference results need PyTorch."""

import sys
import zipfile

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import expit

import covary
from covary import CCA, DeepCCA, InputError, Views
from covary.solvers.deep import objective, torch_networks
from covary.solvers.deep.elementwise import apply_silu
from covary.solvers.deep.perceptron import PerceptronSet, initialize_perceptron
from covary.solvers.deep.training import TrainingOptions


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


def simulate_nonlinear(rng, n=1000, strength=1.0):
    x, y, z = rng.standard_normal((3, n, 4))
    y[:, 0] += 2 * strength * x[:, 1] ** 2
    z[:, 2] += 3 * strength * np.abs(x[:, 1])
    return Views({"x": x, "y": y, "z": z})


def test_only_custom_networks_and_devices_need_pytorch(xy, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    assert DeepCCA(hidden=[8]).fit(*xy).correlations_[0] > 0
    for parameters in ({"device": "cuda"}, {"networks": {"X": object()}}):
        with pytest.raises(InputError, match=r"pip install 'covary\[deep\]'"):
            DeepCCA(**parameters).fit(*xy)


@pytest.mark.parametrize("left_out", ["z", ""])
def test_detects_a_nonlinear_association(left_out, rng):
    data = simulate_nonlinear(rng).without(left_out)
    noise = simulate_nonlinear(rng, strength=0).without(left_out)
    model = DeepCCA().fit(data[:500])
    assert model.score(data[500:]) > 0.8
    assert model.nonlinear_loadings_["x"][1].idxmax() == 1
    assert model.history_.idxmax() < model.history_.index[-1] < 200
    assert abs(model.fit(noise[:500]).score(noise[500:])) < 0.12


def test_linear_networks_give_cca(xy):
    x, y = (np.tile(table, (10, 1)) for table in xy)
    model = DeepCCA(3, hidden=[], weight_decay=0).fit(x[:, :3], y)
    assert_allclose(model.correlations_, CCA().fit(x[:, :3], y).correlations_, atol=1e-5)


def test_confounds_stay_out_of_the_variates(rng):
    site = rng.integers(2, size=900)
    x, y = rng.standard_normal((2, 900, 4)) * (1 + 3 * site[:, None])
    data = Views({"x": x, "y": y}, confounds=site.astype(str))
    assert DeepCCA().fit(Views(data.arrays)[:600]).score(Views(data.arrays)[600:]) > 0.6
    assert abs(DeepCCA().fit(data[:600]).score(data[600:])) < 0.2


def test_custom_networks_are_copied_seeded_and_saved_without_code(torch, rng, tmp_path):
    nn, data = torch.nn, simulate_nonlinear(rng, 400).without("z")
    torch.manual_seed(0)
    network = nn.Sequential(
        nn.Linear(4, 32), nn.BatchNorm1d(32), nn.ReLU(), nn.Dropout(0.1), nn.Linear(32, 2)
    )
    before, state = network[0].weight.clone(), torch.get_rng_state()
    model, refitted = (DeepCCA(networks={"x": network}, hidden=[8]).fit(data) for _ in range(2))
    assert torch.equal(network[0].weight, before)
    assert torch.equal(torch.get_rng_state(), state)
    assert_array_equal(model.transform(data), refitted.transform(data))
    assert model.correlations_[0] > 0.85
    loaded = covary.load(file := covary.save(model, tmp_path / "m"))
    assert {name.rpartition(".")[2] for name in zipfile.ZipFile(file).namelist()} == {"json", "npy"}
    with pytest.raises(InputError, match="Give it to the model again"):
        loaded.transform(data)
    with pytest.raises(InputError, match="not the network"):
        loaded.set_params(networks={"x": nn.Linear(4, 2)}).transform(data)
    assert_array_equal(
        loaded.set_params(networks={"x": network}).transform(data), model.transform(data)
    )


def test_invalid_parameters_raise(torch, xy):
    for parameters, message in (
        ({"device": "cuda:99"}, "cannot use the device"),
        ({"networks": {"X": torch.nn.Linear(9, 1)}}, "fails on its 4 prepared features"),
        ({"networks": {"X": torch.nn.Linear(4, 1)}, "n_components": 2}, "at least 2 outputs"),
        ({"networks": {"X": "mlp"}}, "must be a torch.nn.Module"),
        ({"hidden": [0]}, "hidden must be"),
        ({"validation_size": 2}, "a fraction"),
    ):
        with pytest.raises(InputError, match=message):
            DeepCCA(**parameters).fit(*xy)


def test_shift_scheme_holds_out_one_contiguous_block(rng, monkeypatch):
    seen, fit = [], DeepCCA.fit
    monkeypatch.setattr(DeepCCA, "fit", lambda self, X: seen.append(X.positions) or fit(self, X))
    data = simulate_nonlinear(rng, 240).without("z")
    covary.permutation_test(DeepCCA(hidden=[4], patience=1), data, n_resamples=9, scheme="shift")
    trained = np.isin(range(240), seen[0])
    assert np.count_nonzero(trained != np.roll(trained, 1)) == 2


def test_optimizer_equals_the_pytorch_class(torch, rng):
    """The last parameter is unused, so it has no gradient and must not decay."""
    values = rng.standard_normal((3, 4)).astype("f4")
    actual, expected = ([torch.tensor(x, requires_grad=True) for x in values] for _ in range(2))
    optimizer = torch_networks._AdamW(actual, TrainingOptions(8, 0.02, 0.5, 1, 1))
    reference = torch.optim.AdamW(expected, 0.02, weight_decay=0.5)
    for _ in range(5):
        optimizer.take_step((actual[0] @ actual[1]).square())
        reference.zero_grad()
        (expected[0] @ expected[1]).square().backward()
        reference.step()
    assert_allclose(torch.stack(actual).detach(), torch.stack(expected).detach(), rtol=1e-5)


def test_score_gradients_equal_those_of_automatic_differentiation(torch, rng, monkeypatch):
    monkeypatch.setattr(objective, "_RIDGE", 0)
    monkeypatch.setattr(objective, "_CONFOUND_RIDGE", 0)
    outputs = [torch.tensor(rng.normal(size=(40, p)), requires_grad=True) for p in (2, 3, 2)]
    confounds = [np.column_stack([np.ones(40), rng.normal(size=(40, p))]) for p in (0, 2, 1)]
    links = [(0, 1), (1, 2)]
    score, gradients = objective.compute_score_gradients(
        [x.detach().numpy() for x in outputs],
        list(map(objective.ConfoundRegression, confounds)),
        links,
    )
    bases = [
        torch.linalg.qr(torch.hstack([torch.tensor(columns), output]))[0][:, columns.shape[1] :]
        for output, columns in zip(outputs, confounds, strict=True)
    ]
    expected = sum((bases[i].T @ bases[j]).square().sum() for i, j in links) / len(links)
    expected.backward()
    assert_allclose(score, expected.item())
    assert_allclose(np.hstack(gradients), np.hstack([x.grad for x in outputs]), atol=1e-12)


def test_closed_form_steps_equal_those_of_pytorch(torch, rng):
    widths = [[5, 17, 9, 2], [3, 2], [1, 1, 2]]
    tables = [rng.normal(size=(300, view_widths[0])) for view_widths in widths]
    states = [initialize_perceptron(view_widths, rng) for view_widths in widths]
    settings = TrainingOptions(8, 0.02, 0.5, 1, 1)
    actual = PerceptronSet(states, tables, settings)
    modules = list(map(torch_networks.build_torch_perceptron, states))
    expected = torch_networks.TorchNetworkSet(modules, tables, settings, "cpu")
    for _ in range(8):
        rows, gradients = rng.permutation(300)[:21], rng.normal(size=(3, 21, 2))
        assert_allclose(actual.run_forward_pass(rows), expected.run_forward_pass(rows), atol=2e-5)
        for networks in (actual, expected):
            networks.update_weights(gradients, 0.4)
    outputs = [networks.compute_averaged_outputs(np.arange(300)) for networks in (actual, expected)]
    assert_allclose(*outputs, atol=2e-5)
    for state, expected_state in zip(
        actual.copy_averaged_states(), expected.copy_averaged_states(), strict=True
    ):
        assert list(state) == list(expected_state)
        for name, values in state.items():
            assert_allclose(values, expected_state[name], atol=2e-5, strict=True)


def test_silu_and_its_derivative_equal_their_definitions():
    inputs = np.linspace(-60, 60, 4001, dtype="f4")[None]
    values, sigmoids = inputs.copy(), expit(inputs.astype(float))
    derivatives = apply_silu(values, np.zeros(4001, "f4"))
    assert_allclose(values, inputs * sigmoids, rtol=1e-6, atol=1e-6)
    assert_allclose(derivatives, sigmoids * (1 + inputs * (1 - sigmoids)), atol=3e-6)


def test_results_do_not_depend_on_n_jobs(rng):
    model, data = DeepCCA(hidden=[8], patience=2), simulate_nonlinear(rng, 100).without("z")
    serial, parallel = (
        covary.holdout(model, data, n_resamples=6, random_state=0, n_jobs=n_jobs)
        for n_jobs in (1, 2)
    )
    assert_array_equal(serial.correlations, parallel.correlations)
