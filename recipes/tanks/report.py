"""Print each run's free-run test RMSE, and plot the median run's forecast. Usage: report.py FOLDER"""

import sys
from pathlib import Path

import h5py
from matplotlib.figure import Figure

import nnlm

SECONDS_A_SAMPLE = 4

folder = Path(sys.argv[1])
test = folder / "test.h5"
models = {
    run.name: nnlm.load(run, device="cpu") for run in [*sorted(folder.glob("seed*")), folder / "online"]
}
errors = {name: model.evaluate(test, closed_loop=True)["rmse"] for name, model in models.items()}
seeds = sorted((name for name in models if name != "online"), key=errors.get)
median = seeds[len(seeds) // 2]
for name, error in errors.items():
    print(f"{name}: free-run test RMSE {error:.3f} V")
print(f"median of {len(seeds)} seeds: {errors[median]:.3f} V")

with h5py.File(test) as file:
    level = file["targets/data"][:, 0]
time = [SECONDS_A_SAMPLE * sample for sample in range(len(level))]
figure = Figure(figsize=(10, 4), layout="constrained")
axes = figure.subplots()
axes.plot(time, level, color="black", label="measured")
for name, label in ((median, "BPTT, median seed"), ("online", "online RTRL")):
    (forecast,) = models[name].predict(test, closed_loop=True)
    axes.plot(time, forecast[:, 0], linewidth=1, label=f"{label}: RMSE {errors[name]:.2f} V")
axes.set(
    xlabel="time (s)",
    ylabel="level of the lower tank (V)",
    title="Cascaded tanks: free run on the test record",
)
figure.legend(loc="outside lower center", ncols=3)
figure.savefig(folder / "forecast.png", dpi=120)
print(f"plot: {folder / 'forecast.png'}")
