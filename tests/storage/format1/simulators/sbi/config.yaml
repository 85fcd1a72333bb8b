{seed: 0, simulation_count: 1500, sample_count: 5}
