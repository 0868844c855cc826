# R bridgesampling's Warp-III, for benchmarks/draws.py. Each line of input is a request:
# a directory, the dimension and a seed. The density lives in Python, so a first pass only lists the
# points that it asks for, and a second, with the same seed, is given their values.
suppressMessages(library(bridgesampling))
input <- file("stdin", "r")
read_doubles <- function(path) readBin(path, "double", file.size(path) / 8)

while (length(request <- readLines(input, 3)) == 3) {
  d <- as.integer(request[2])
  draws <- matrix(read_doubles(file.path(request[1], "draws")), ncol = d, byrow = TRUE)
  colnames(draws) <- paste0("x", 1:d)
  open <- setNames(rep(Inf, d), colnames(draws))
  estimate <- function(log_density, iterations) {
    set.seed(as.integer(request[3]))
    calls <<- 0
    suppressWarnings(bridge_sampler(
      draws, log_posterior = function(x, data) { calls <<- calls + 1; log_density(x) },
      data = NULL, lb = -open, ub = open, method = "warp3", maxiter = iterations, silent = TRUE
    ))$logml
  }
  points_file <- file(file.path(request[1], "points"), "wb")
  try(estimate(function(x) { writeBin(as.vector(x), points_file); 0 }, 2), silent = TRUE)
  close(points_file)
  cat("listed\n")
  flush(stdout())
  readLines(input, 1)
  values <- read_doubles(file.path(request[1], "values"))
  cat(sprintf("%.12g\n", estimate(function(x) values[calls], 1000)))
  flush(stdout())
}
