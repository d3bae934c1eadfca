apiVersion: v1
kind: Namespace
metadata:
  name: riffle
  labels:
    pod-security.kubernetes.io/warn: restricted
