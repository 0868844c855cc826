import numpy as np
import pytest

import marglik as ml
from tests.integration.samplers.common import assert_matches, import_sampler

cobaya, getdist = import_sampler("cobaya"), import_sampler("getdist")

LOG_Z = -2.995732  # x ~ Uniform(-10, 10), and 1 ~ N(x, 1)


def run(root, samples=4000, prior=None, **mcmc):
    info = {
        "likelihood": {"fit": lambda x: -0.5 * ((x - 1) ** 2 + np.log(2 * np.pi))},
        "params": {
            "x": {"prior": {"min": -10, "max": 10}, "ref": -9, "proposal": 1},
            "square": {"derived": "lambda x: x**2"},
        },
        "sampler": {"mcmc": {"max_samples": samples, "Rminus1_stop": 0, "seed": 1, **mcmc}},
        "output": str(root),
        **({"prior": prior} if prior else {}),
    }
    return cobaya.run(info, no_mpi=True)[1]


@pytest.fixture(scope="module")
def chain(tmp_path_factory):
    root = tmp_path_factory.mktemp("cobaya") / "run"
    return root, run(root)


def test_files_with_weights_burn_in_and_a_derived_column(chain):
    root, sampler = chain
    for source in (root, f"{root}.1.txt", sampler):
        result = ml.evidence(draws=source, rng=0)
        assert_matches(result, LOG_Z)
        assert result.draws.names == ("x",)
    assert ml.read_draws(root).bounds == ((-10, 10),)


def test_cobaya_derived_column_raises_without_the_settings(chain, tmp_path):
    copy = tmp_path / "bare.1.txt"
    copy.write_text(chain[0].with_name("run.1.txt").read_text())
    with pytest.raises(ml.MarglikError, match=r"derived|square"):
        ml.evidence(draws=copy, rng=0)
    assert_matches(ml.evidence(draws=ml.read_draws(copy, columns=["x"]), rng=0), LOG_Z)


def test_getdist_files_require_the_density_convention(chain, tmp_path):
    getdist.loadMCSamples(str(chain[0]), no_cache=True).saveAsText(str(tmp_path / "gd"))
    with pytest.raises(ml.InputError, match="second column"):
        ml.evidence(draws=tmp_path / "gd")
    assert_matches(ml.evidence(draws=ml.read_draws(tmp_path / "gd", normalized=True), rng=0), LOG_Z)


def test_cobaya_tempered_chain_is_reweighted(tmp_path):
    run(tmp_path / "hot", temperature=2)
    result = ml.evidence(draws=tmp_path / "hot", rng=0)
    assert_matches(result, LOG_Z)
    assert result.draws.summary()["x"]["sd"] == pytest.approx(1, abs=0.1)


def test_cobaya_external_prior_is_not_assumed_normalised(tmp_path):
    run(tmp_path / "ext", 200, prior={"tilt": "lambda x: -x**2"})
    with pytest.raises(ml.InputError, match="minuslogprior__tilt"):
        ml.evidence(draws=tmp_path / "ext")
