# Headless, so that the name gives every ready replica and each client reads from all of them.
apiVersion: v1
kind: Service
metadata:
  name: riffle
spec:
  clusterIP: None
  selector: {app.kubernetes.io/name: riffle}
  ports:
    - {name: grpc, port: 7470, targetPort: grpc}
    - {name: metrics, port: 7471, targetPort: metrics}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: riffle
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {app.kubernetes.io/name: riffle}
---
# Replicas have no identity and keep nothing that matters, so they need no StatefulSet.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: riffle
spec:
  replicas: 3
  strategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  minReadySeconds: 30 # clients take in one replica before the next goes
  selector:
    matchLabels: {app.kubernetes.io/name: riffle}
  template:
    metadata:
      labels: {app.kubernetes.io/name: riffle}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app.kubernetes.io/name: riffle}
      containers:
        - name: riffle
          image: riffle
          args:
            - serve
            - /etc/riffle/recipes
            - --listen=0.0.0.0:7470
            - --metrics=0.0.0.0:7471
            - --health=0.0.0.0:7472
            - --tls-cert=/etc/riffle/tls/tls.crt
            - --tls-key=/etc/riffle/tls/tls.key
            - --access=/etc/riffle/access/access.yaml
            - --memory=8GiB
            - --disk=50GiB
          # Half as much again as --memory, and a little more than --disk.
          resources:
            requests: {cpu: "4", memory: 12Gi, ephemeral-storage: 56Gi}
            limits: {memory: 12Gi, ephemeral-storage: 56Gi}
          envFrom:
            - configMapRef: {name: riffle-settings}
            - secretRef: {name: riffle-storage}
          ports:
            - {name: grpc, containerPort: 7470}
            - {name: metrics, containerPort: 7471}
          # These probes cannot speak TLS, so they ask --health, a plain port that answers nothing else.
          startupProbe:
            grpc: {port: 7472}
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: 60
          readinessProbe:
            grpc: {port: 7472}
            timeoutSeconds: 5
          livenessProbe:
            grpc: {port: 7472}
            timeoutSeconds: 10
            failureThreshold: 6
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: recipes, mountPath: /etc/riffle/recipes}
            - {name: tls, mountPath: /etc/riffle/tls}
            - {name: access, mountPath: /etc/riffle/access}
            - {name: cache, mountPath: /var/cache/riffle}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - {name: recipes, configMap: {name: riffle-recipes}}
        - {name: tls, secret: {secretName: riffle-tls}}
        - {name: access, secret: {secretName: riffle-access}}
        - {name: cache, emptyDir: {}}
        - {name: tmp, emptyDir: {}}
