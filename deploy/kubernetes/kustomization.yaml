# Run ./make-secrets.sh, edit recipes/ and the values below, then: kubectl apply -k .
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: riffle
resources: [namespace.yaml, replicas.yaml]
# Add training-job.yaml to the resources to try the replicas.

images:
  - {name: riffle, newName: registry.example.com/riffle, newTag: "1.1.0"}

configMapGenerator:
  - name: riffle-settings
    literals: [RIFFLE_STATE=s3://my-bucket/riffle-state]
  # With a fixed name, an edit reaches the replicas without restarting them.
  - name: riffle-recipes
    files: [recipes/mix.yaml]
    options: {disableNameSuffixHash: true}

secretGenerator:
  - name: riffle-tls
    type: kubernetes.io/tls
    files: [secrets/tls.crt, secrets/tls.key]
  - name: riffle-storage
    envs: [secrets/storage.env]
  - name: riffle-access
    files: [secrets/access.yaml]
    options: {disableNameSuffixHash: true}
  - name: riffle-client
    files: [ca.crt=secrets/tls.crt, secrets/secret]
    options: {disableNameSuffixHash: true}
