#!/bin/sh
#SBATCH --job-name=nmz
#SBATCH --array=1-50
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --cpus-per-task=2
#SBATCH --time=8:30:00

# sbatch campaign.sbatch SCENARIO --for 8h
#
# Submit it with NMZ_STORE=mongodb://... in the environment. nmz needs root on each node, so either submit as root, or
# have this in sudoers, which gives those users all of root's power:
#
#   %testers ALL = (root) NOPASSWD:SETENV: /usr/local/bin/nmz
set -- nmz run --campaign "slurm-$SLURM_ARRAY_JOB_ID" --jobs "$SLURM_CPUS_PER_TASK" "$@"
[ "$(id -u)" = 0 ] || set -- sudo --preserve-env "$@"
exec "$@"
