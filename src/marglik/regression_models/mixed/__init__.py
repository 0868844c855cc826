"""Normal linear models with one variance ratio g for each factor term, fixed or random.

y = μ + Σ X_k β_k + N(0, σ²), with p(μ, σ²) ∝ 1/σ², β_k ~ N(0, g_k σ² I) and
g_k ~ InverseGamma(1/2, r_k²/2): Rouder, Morey, Speckman and Province (2012), Default Bayes factors
for ANOVA designs. The coefficients and σ are integrated analytically, and the g's numerically.
"""
