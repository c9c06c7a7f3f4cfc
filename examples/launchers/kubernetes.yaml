# Train the digits example on two pods, with the aggregator as a sidecar. Needs Kubernetes 1.29.
# Push the two targets of docker/Dockerfile where the cluster can pull them, name them below, and:
#
#   kubectl apply -f examples/launchers/kubernetes.yaml
#   kubectl logs -f -c aggregator -l job-name=digits,batch.kubernetes.io/job-completion-index=0
#
# The job's container scores last, so its image needs the extras of your metrics too. Give `watch`
# and `run` the same --metrics and --config.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: evals
spec:
  # Add a storageClassName if the default class cannot be shared between nodes.
  accessModes: [ReadWriteMany]
  resources:
    requests:
      storage: 1Gi
---
# Gives pod 0 the name digits-0.digits.
apiVersion: v1
kind: Service
metadata:
  name: digits
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    job-name: digits
---
apiVersion: batch/v1
kind: Job
metadata:
  name: digits
spec:
  completionMode: Indexed
  completions: 2
  parallelism: 2
  # A pod that came back alone could not rejoin the other.
  backoffLimit: 0
  template:
    spec:
      subdomain: digits
      restartPolicy: Never
      # As process 1, a shell or `sleep` would ignore SIGTERM.
      shareProcessNamespace: true
      # One user, because the aggregator publishes into folders that the job made.
      securityContext:
        runAsNonRoot: true
        runAsUser: 1000
        runAsGroup: 1000
        # Some NFS volumes ignore fsGroup. Make those writable by user 1000 yourself.
        fsGroup: 1000
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile:
          type: RuntimeDefault
      volumes:
        - name: evals
          persistentVolumeClaim:
            claimName: evals
      initContainers:
        - name: aggregator
          image: gatherless-aggregator:0.1.0
          restartPolicy: Always # this makes it a sidecar
          command:
            - sh
            - -c
            - |
              # Every pod has this container, and one aggregator is enough.
              [ "$JOB_COMPLETION_INDEX" = 0 ] || exec sleep infinity
              exec aggregator watch "$ROOT"
          env:
            - &root {name: ROOT, value: /evals/digits}
          volumeMounts: &mounts
            - {name: evals, mountPath: /evals}
          securityContext: &unprivileged
            allowPrivilegeEscalation: false
            capabilities:
              drop: [ALL]
          resources:
            requests: {cpu: 500m, memory: 512Mi}
      containers:
        - name: job
          image: gatherless-job:0.1.0
          workingDir: /opt
          command:
            - sh
            - -ec
            - |
              torchrun --nnodes=2 --node-rank="$JOB_COMPLETION_INDEX" \
                --nproc-per-node="$RANKS_PER_NODE" \
                --master-addr="$MASTER_ADDR" --master-port="$MASTER_PORT" \
                examples/train_digits.py "$ROOT"
              # The sidecar is stopped once this container ends, and its status is ignored.
              # So the last evaluation is scored here, and a failed one fails the Job.
              [ "$JOB_COMPLETION_INDEX" != 0 ] || exec aggregator run "$ROOT" --wait 180
          env:
            - *root
            - {name: RANKS_PER_NODE, value: "2"}
            - {name: MASTER_ADDR, value: digits-0.digits}
            - {name: MASTER_PORT, value: "29500"}
          volumeMounts: *mounts
          securityContext: *unprivileged
          resources:
            requests: {cpu: "2", memory: 2Gi}
