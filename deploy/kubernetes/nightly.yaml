# A DaskJob has no schedule, so a CronJob replaces it every night. One that is still running is
# stopped, and the new one goes on from its checkpoints.
apiVersion: batch/v1
kind: CronJob
metadata:
  name: dask-lda-nightly
spec:
  schedule: "0 2 * * *"
  timeZone: Etc/UTC
  concurrencyPolicy: Forbid
  jobTemplate:
    spec:
      backoffLimit: 3
      activeDeadlineSeconds: 1800
      template:
        spec:
          serviceAccountName: dask-lda-nightly
          restartPolicy: Never
          securityContext:
            runAsNonRoot: true
            runAsUser: 1000
            seccompProfile: {type: RuntimeDefault}
          containers:
            - name: submit
              image: rancher/kubectl:v1.33.0
              args: [replace, --force, --cascade=foreground, --filename=/manifests/daskjob.yaml]
              securityContext:
                allowPrivilegeEscalation: false
                capabilities: {drop: [ALL]}
              volumeMounts:
                - {name: manifests, mountPath: /manifests, readOnly: true}
          volumes:
            - name: manifests
              configMap: {name: dask-lda-daskjob}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: dask-lda-nightly
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: dask-lda-nightly
rules:
  - apiGroups: [kubernetes.dask.org]
    resources: [daskjobs]
    verbs: [get, list, watch, create, delete]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: dask-lda-nightly
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: dask-lda-nightly}
subjects:
  - {kind: ServiceAccount, name: dask-lda-nightly}
