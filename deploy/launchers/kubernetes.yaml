# The first pod plans, then all train. It expects the chart's release `meshplan` in the namespace
# `meshplan`, the ConfigMap `train` with train.py, and the Secret `meshplan-client`.
apiVersion: batch/v1
kind: Job
metadata:
  name: train
spec:
  completionMode: Indexed
  completions: 2 # With parallelism and NODES.
  parallelism: 2
  backoffLimit: 0 # One pod cannot join again by itself.
  template:
    spec:
      subdomain: train
      restartPolicy: Never
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: train
          image: meshplan:0.1.0
          command:
            - sh
            - -ec
            - |
              if [ "$JOB_COMPLETION_INDEX" = 0 ]; then
                meshplan plan /app/train.py:example --cluster "$DEVICE:${NODES}x$RANKS_PER_NODE" \
                  --label job=train --output /tmp/plan.pb
              fi
              exec torchrun --nnodes "$NODES" --nproc-per-node "$RANKS_PER_NODE" \
                --node-rank "$JOB_COMPLETION_INDEX" --master-addr train-0.train \
                /app/train.py /tmp/plan.pb
          env:
            - {name: DEVICE, value: cpu}
            - {name: NODES, value: "2"}
            - {name: RANKS_PER_NODE, value: "2"}
            - {name: MESHPLAN_SERVER, value: "dns:///meshplan.meshplan.svc:50051"}
            - {name: MESHPLAN_TLS_CA, value: /etc/meshplan/ca.crt}
            - name: MESHPLAN_TOKEN
              valueFrom:
                secretKeyRef: {name: meshplan-client, key: token}
          resources:
            requests: {cpu: "2", memory: 2Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: app, mountPath: /app, readOnly: true}
            - {name: client, mountPath: /etc/meshplan, readOnly: true}
            - {name: tmp, mountPath: /tmp}
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - {name: app, configMap: {name: train}}
        - {name: client, secret: {secretName: meshplan-client}}
        - {name: tmp, emptyDir: {}}
        # NCCL's ranks in a pod talk through shared memory, and a container's own is only 64 MiB.
        - {name: shm, emptyDir: {medium: Memory}}
---
# Gives the pods their names.
apiVersion: v1
kind: Service
metadata:
  name: train
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {batch.kubernetes.io/job-name: train}
