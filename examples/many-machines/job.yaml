# kubectl create secret generic nmz-store --from-literal=url=mongodb://...
# kubectl create -f job.yaml
apiVersion: batch/v1
kind: Job
metadata:
  generateName: nmz-
spec:
  completionMode: Indexed
  completions: 50
  parallelism: 50
  backoffLimit: 100
  # A shard that was evicted goes on in a new pod. A verdict or an error is final.
  podFailurePolicy:
    rules:
      - action: Ignore
        onPodConditions: [{ type: DisruptionTarget }]
      - action: FailJob
        onExitCodes: { operator: In, values: [1, 2] }
  template:
    spec:
      restartPolicy: Never
      containers:
        - name: nmz
          # Your image, with nmz, the program and the scenario.
          image: example.com/your-tests
          command: [nmz, run, /scenario, --for, 8h, --campaign, $(JOB), --shard, auto/50]
          workingDir: /history
          env:
            - name: JOB
              valueFrom:
                fieldRef: { fieldPath: "metadata.labels['batch.kubernetes.io/job-name']" }
            - name: NMZ_STORE
              valueFrom:
                secretKeyRef: { name: nmz-store, key: url }
          # For namespaces, mounts, /dev/fuse, netfilter and ptrace.
          securityContext: { privileged: true, runAsUser: 0 }
          resources:
            requests: { cpu: 2, memory: 2Gi }
          volumeMounts: [{ name: history, mountPath: /history }]
      # Runs wait here while the database is away. A shared volume would let them outlive their pod.
      volumes: [{ name: history, emptyDir: {} }]
