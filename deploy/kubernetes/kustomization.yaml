# kubectl apply --namespace NAME --kustomize deploy/kubernetes
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [resources.yaml, nightly.yaml]
configMapGenerator:
  - name: dask-lda-daskjob
    files: [daskjob.yaml]
