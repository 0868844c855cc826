"""Is there a line in this simulated spectrum? The priors are transforms, as for nested samplers.

marglik compare examples/spectral_line.py:continuum examples/spectral_line.py:line
"""

import numpy as np

import marglik as ml

wavelength = np.linspace(650, 660, 120)
NOISE = 0.1


def compute_spectrum(level, height=0.0, centre=655.0, width=1.0):
    return level + height * np.exp(-0.5 * ((wavelength - centre) / width) ** 2)


flux = np.random.default_rng(5).normal(compute_spectrum(1.0, 0.25, 656.3, 0.2), NOISE)


def log_likelihood(parameters):
    residuals = (flux - compute_spectrum(*parameters)) / NOISE
    return -0.5 * residuals @ residuals - len(flux) * np.log(NOISE * np.sqrt(2 * np.pi))


def transform_line_prior(u):
    return [2 * u[0], u[1], 650 + 10 * u[2], 0.1 * 10 ** u[3]]


continuum = ml.Model(log_likelihood, ml.PriorTransform(lambda u: 2 * u, 1), names=["level"])
line = ml.Model(
    log_likelihood,
    ml.PriorTransform(transform_line_prior, 4),
    names=["level", "height", "centre", "width"],
)
model = line

if __name__ == "__main__":
    print(ml.compare({"continuum": continuum, "line": line}, rng=1))
