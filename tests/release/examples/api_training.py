import hsl_jax

config = hsl_jax.load_config("config=smax_6h_vs_8z", algo="qmix", seeds=3, run_dir="runs/qmix")
summary = hsl_jax.run_training(config)
rows = hsl_jax.RunFolder(summary["run_dir"]).metrics()
report = hsl_jax.write_report("runs/qmix", "qmix_report")
print(rows[-1]["win_rate"], report.results[0]["iqm"])
