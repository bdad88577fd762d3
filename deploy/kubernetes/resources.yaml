apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: dask-lda-data
spec:
  accessModes: [ReadWriteMany]
  resources:
    requests: {storage: 100Gi}
---
# Whoever reaches a Dask scheduler or worker can run any code there, so only the job's own pods may.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: dask-lda
spec:
  podSelector:
    matchLabels: {dask.org/cluster-name: dask-lda}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {dask.org/cluster-name: dask-lda}
