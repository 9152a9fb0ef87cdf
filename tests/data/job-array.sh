#!/bin/bash
# Under scripts/servers: a campaign of two shards. The database is killed, and then a task that has runs waiting for it.
set -euo pipefail

await() {
    until "$@"; do sleep 0.1; done
}
made() {
    [ "$(wc -l <"made-$1")" -ge "$2" ]
}
has_ended() {
    [ -z "$(squeue --noheader --jobs "$1")" ]
}

# Each shard stops at its 10th and 20th run, until it is let on.
cat >work.sh <<'END'
echo >>"made-$SLURM_ARRAY_TASK_ID"
gate=gate-$(wc -l <"made-$SLURM_ARRAY_TASK_ID")
case $gate in gate-10 | gate-20) until [ -e "$gate" ]; do sleep 0.05; done ;; esac
END
touch made-1 made-2
# It notes which process is the task.
# shellcheck disable=SC2016
sed '/^set -- nmz/i echo $$ >"pid-$SLURM_ARRAY_TASK_ID"' "$EXAMPLES/many-machines/campaign.sbatch" >campaign.sbatch
job=$(sbatch --parsable --array=1-2 --cpus-per-task=1 campaign.sbatch --runs 30 --only fs -- sh work.sh)
await made 1 10
await made 2 10
kill -9 "$(cat "$SERVERS/data/mongod.lock")"
touch gate-10
await made 1 20
await made 2 20
await grep -q "runs wait" "slurm-${job}_2.out"

kill -9 "$(cat pid-1)"
await has_ended "${job}_1"
scontrol requeue "${job}_1"
# Or it would wait for two minutes. In the second in which it was killed, Slurm would refuse it.
scontrol update "JobId=${job}_1" StartTime=now+2
start-mongod
touch gate-20
await has_ended "$job"
nmz list --json -n 0 >runs.json
nmz report --campaign "slurm-$job" --junit-xml results.xml
