# compare: a Bayes factor for the effect of species on a penguin's mass, given its flipper length
base: hierarchy.yaml
variants:
  by species: {}
  pooled:
    target:
      parameters: {spread: null, offset: null}
      observed:
        body_mass_g: Normal(a + b * (flipper_length_mm - 200), noise)
