"""A posterior over the log ratio: a sum of products of one-column functions, sampled by Gibbs moves."""
