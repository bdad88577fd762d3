# One run on a cluster of its own, which the Dask operator removes when the job ends.
# Set the image, and put the job file and its data on the volume of resources.yaml.
apiVersion: kubernetes.dask.org/v1
kind: DaskJob
metadata:
  name: dask-lda
spec:
  job:
    spec:
      restartPolicy: Never
      automountServiceAccountToken: false
      securityContext: &user
        runAsNonRoot: true
        runAsUser: 1000
        fsGroup: 1000
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: job
          image: &image dask-lda:0.1.0
          args: [dask-lda, run, pipelines/nightly.toml, --retries, "5", --quiet, --json]
          securityContext: &unprivileged
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          resources:
            requests: {cpu: "1", memory: 2Gi}
            limits: {memory: 4Gi}
          volumeMounts: &mounts
            - {name: data, mountPath: /data}
      volumes: &volumes
        - name: data
          persistentVolumeClaim: {claimName: dask-lda-data}
  cluster:
    spec:
      worker:
        replicas: 4
        spec:
          automountServiceAccountToken: false
          securityContext: *user
          containers:
            - name: worker
              image: *image
              args:
                - dask
                - worker
                - --name=$(DASK_WORKER_NAME)
                - --host=$(POD_IP)
                - --nthreads=2
                - --memory-limit=4GiB
                - --no-dashboard
                - --dashboard-address=127.0.0.1:0
              env:
                - &pod-ip
                  name: POD_IP
                  valueFrom:
                    fieldRef: {fieldPath: status.podIP}
              securityContext: *unprivileged
              resources:
                requests: {cpu: "2", memory: 4Gi}
                limits: {memory: 4Gi}
              volumeMounts: *mounts
          volumes: *volumes
      scheduler:
        spec:
          automountServiceAccountToken: false
          securityContext: *user
          containers:
            - name: scheduler
              image: *image
              args:
                - dask
                - scheduler
                - --host=$(POD_IP)
                - --port=8786
                - --no-dashboard
                - --dashboard-address=$(POD_IP):8787
              env:
                - *pod-ip
                - name: DASK_DISTRIBUTED__SCHEDULER__NO_WORKERS_TIMEOUT
                  value: 30m
              ports:
                - {name: tcp-comm, containerPort: 8786, protocol: TCP}
                - {name: http-dashboard, containerPort: 8787, protocol: TCP}
              readinessProbe:
                httpGet: {path: /health, port: http-dashboard}
                periodSeconds: 5
              securityContext: *unprivileged
              resources:
                requests: {cpu: "1", memory: 2Gi}
                limits: {memory: 4Gi}
        service:
          type: ClusterIP
          selector:
            dask.org/cluster-name: dask-lda
            dask.org/component: scheduler
          ports:
            - {name: tcp-comm, port: 8786, targetPort: tcp-comm, protocol: TCP}
            - {name: http-dashboard, port: 8787, targetPort: http-dashboard, protocol: TCP}
