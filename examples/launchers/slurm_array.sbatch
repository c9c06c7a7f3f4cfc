#!/usr/bin/env bash
# Share one evaluation among the tasks of a job array. Each takes what is left whenever it starts,
# so tasks may be requeued, and submitting again finishes what a time limit cut short.
#
#   sbatch examples/launchers/slurm_array.sbatch
#
#SBATCH --job-name=digits-array
#SBATCH --array=0-3
#SBATCH --time=00:15:00
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail

# No job id in the root: every task, and every later submission, must find the same one.
python -m examples.resume_digits "${ROOT:-evals/digits-array}"
