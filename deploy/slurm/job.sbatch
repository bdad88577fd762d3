#!/bin/bash
# sbatch deploy/slurm/job.sbatch pipelines/nightly.toml [--queue NAME --workers 16 ...]
# Submit from the repository's root, with the Python environment active.
#SBATCH --job-name=dask-lda
#SBATCH --cpus-per-task=2
#SBATCH --mem=8G
#SBATCH --time=12:00:00
#SBATCH --signal=B:TERM@60
#SBATCH --requeue

# Dask's profiler can deadlock a worker on Python 3.11. The workers' jobs inherit this.
export DASK_DISTRIBUTED__WORKER__PROFILE__ENABLED=False
exec python deploy/slurm/run_job.py "$@" --retries 3 --quiet --json
