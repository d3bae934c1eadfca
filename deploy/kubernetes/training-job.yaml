# Two ranks of deploy/train.py. A pod that is evicted comes back and resumes from its checkpoint.
apiVersion: batch/v1
kind: Job
metadata:
  name: training
spec:
  completionMode: Indexed
  completions: 2
  parallelism: 2
  podReplacementPolicy: Failed # never two pods for one rank
  template:
    spec:
      restartPolicy: OnFailure
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: train
          image: riffle
          command: [python, /opt/riffle/train.py, mix, /checkpoints]
          env:
            - {name: RIFFLE_SERVER, value: "riffle.riffle.svc:7470"}
            - {name: RIFFLE_CA, value: /etc/riffle/client/ca.crt}
            - name: RIFFLE_SECRET
              valueFrom:
                secretKeyRef: {name: riffle-client, key: secret}
            - {name: RIFFLE_PATIENCE, value: "300"}
            - {name: WORLD_SIZE, value: "2"}
            - name: RANK
              valueFrom:
                fieldRef: {fieldPath: "metadata.annotations['batch.kubernetes.io/job-completion-index']"}
          resources:
            requests: {cpu: "1", memory: 1Gi}
            limits: {memory: 1Gi}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: client, mountPath: /etc/riffle/client}
            - {name: checkpoints, mountPath: /checkpoints}
      volumes:
        - {name: client, secret: {secretName: riffle-client}}
        - {name: checkpoints, persistentVolumeClaim: {claimName: training-checkpoints}}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: training-checkpoints
spec:
  accessModes: [ReadWriteMany]
  resources:
    requests: {storage: 1Gi}
