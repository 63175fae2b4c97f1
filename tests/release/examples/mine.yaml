# python -m hsl_jax.train config=mine.yaml
config: smax_mmm2
algo: qmix
lr: 3e-4
eval: {episodes: 256}
