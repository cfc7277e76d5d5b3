"""The GPU check: what a real GPU does, beside what was predicted. docs/devices.md has its use.

`pack` needs the checkout's build. `run` needs only the checkout, the kit that `pack` made, and a
PyTorch for CUDA with transformers, PEFT and torchvision.
"""

import argparse
import json
import multiprocessing
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import asdict
from pathlib import Path

import google.protobuf
import torch

import meshplan
from meshplan import _verify
from tests.cuda import kernels, shared_gpu, steps, values
from tests.cuda.jobs import JOBS
from tests.cuda.processes import in_new_process

ROOT = Path(__file__).parents[2]
PARTS = ("values", "calls", "kernels", "jobs")


def pack(kit, names):
    """Saves the jobs' plans, and what a GPU machine may lack: Protobuf, the client and Abseil."""
    environment = Path(os.environ["CONDA_PREFIX"])
    folders = {
        "google": Path(google.protobuf.__file__).parents[1],
        "meshplan": Path(meshplan.__file__).parent,
        "include/absl": environment / "include/absl",
        "lib/cmake/absl": environment / "lib/cmake/absl",
    }
    for name, source in folders.items():
        shutil.rmtree(kit / name, ignore_errors=True)
        shutil.copytree(source, kit / name, ignore=shutil.ignore_patterns("__pycache__"))
    for library in environment.glob("lib/libabsl_*.so.*"):
        shutil.copy(library, kit / "lib")
    (kit / "values").mkdir(exist_ok=True)
    with meshplan.Client() as client:
        for name, job in values.JOBS.items():
            job.plan(client).save(kit / f"values/{name}.pb")
        for name in names:
            JOBS[name].plan(client).save(kit / f"{name}.pb")


def run(kit, out, names, parts):
    """Returns whether all have run. What is timed has the machine to itself."""
    out.mkdir(parents=True, exist_ok=True)
    # Asking CUDA itself whether there is a GPU would forbid the server to fork.
    os.environ.update(PYTORCH_NVML_BASED_CUDA_CHECK="1", OMP_NUM_THREADS="1")
    multiprocessing.set_forkserver_preload(["tests.cuda.values", "meshplan._runtime.apply"])
    build = _start_build(kit) if "calls" in parts else None
    passed = True
    if "values" in parts:
        # Ranks that wait in NCCL keep the GPU busy, so more jobs with several would all crawl.
        with ThreadPoolExecutor(max(os.cpu_count() // 2, 1)) as wide, ThreadPoolExecutor(2) as two:
            runs = [
                (two if job.devices > 1 else wide).submit(_compare_values, kit / f"values/{x}.pb")
                for x, job in values.JOBS.items()
            ]
            rows = (run.result() for run in as_completed(runs))
            passed &= _write(out / "values.jsonl", rows, _worst_value)
    if build:
        with (out / "calls.tsv").open("w") as file:
            program = kit / "build/bin/meshplan-gpu-check"
            passed &= not build.wait() and not subprocess.call([program, "cuda"], stdout=file)
    if "kernels" in parts:
        in_new_process(_write_kernels, out / "kernels.csv")
    if "jobs" in parts:
        print(f"{'measured / predicted':30}    live  reserved   step  retries", flush=True)
        rows = (_run_job(name, kit / f"{name}.pb") for name in names)
        passed &= _write(out / "jobs.jsonl", rows, _ratios)
    return passed


def _write(path, rows, summary):
    """Returns whether none has an error."""
    passed = True
    with path.open("w", buffering=1) as file:
        for row in rows:
            print(json.dumps(row), file=file)
            print(f"{row['job']:30}", row.get("error", "")[-300:] or summary(row), flush=True)
            passed &= "error" not in row
    return passed


def _compare_values(path):
    job, plan, row = values.JOBS[path.stem], meshplan.Plan.load(path), {"job": path.stem}
    try:
        arguments = job.build, plan, values.STEPS, (), shared_gpu.on_ranks
        checks = in_new_process(_verify.check_numbers, *arguments)
    except Exception as error:
        return row | {"error": f"{type(error).__name__}: {error}"}
    failed = [str(check) for check in checks if not check.passed]
    return row | {"checks": list(map(asdict, checks))} | ({"error": failed[0]} if failed else {})


def _worst_value(row):
    return "  ".join("{name} {error:8.1e} of {limit:.0e}".format(**x) for x in row["checks"])


def _start_build(kit):
    script = 'cmake -S "$1" -B "$2/build" -G Ninja "${@:3}" && ninja -C "$2/build"'
    options = ["-DMESHPLAN_GPU_CHECK=ON", f"-DMESHPLAN_TORCH={torch.__path__[0]}"]
    command = ["bash", "-c", script, "-", ROOT, kit, *options, f"-DCMAKE_PREFIX_PATH={kit}"]
    return subprocess.Popen(command, stdout=sys.stderr)


def _write_kernels(path):
    with path.open("w") as file:
        kernels.write(file)


def _run_job(name, path):
    plan = meshplan.Plan.load(path)
    figures = ("peak_bytes", "reserved_bytes", "step_seconds")
    row = {"job": name, "predicted": {figure: getattr(plan, figure) for figure in figures}}
    try:
        return row | {"measured": in_new_process(steps.train_saved, JOBS[name], path)}
    except Exception as error:
        return row | {"error": f"{type(error).__name__}: {error}"}


def _ratios(row):
    ratios = (row["measured"][name] / value for name, value in row["predicted"].items())
    return " ".join(f"{ratio:8.3f}" for ratio in ratios) + f"{row['measured']['retries']:7}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("action", choices=("pack", "run"))
    parser.add_argument("kit", type=Path)
    parser.add_argument("--out", type=Path, default=Path("build/gpu-check-results"))
    parser.add_argument("--jobs", nargs="*", choices=JOBS, default=list(JOBS), metavar="JOB")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    args = parser.parse_args()
    if args.action == "pack":
        pack(args.kit, args.jobs)
    elif not run(args.kit.resolve(), args.out, args.jobs, args.parts):
        sys.exit(1)


if __name__ == "__main__":
    main()
