# One process owns a checkpoint. A StatefulSet ends the old pod before it starts the new one.
apiVersion: apps/v1
kind: StatefulSet
metadata: {name: floodmark}
spec:
  serviceName: floodmark
  replicas: 1
  selector: {matchLabels: {app: floodmark}}
  template:
    metadata: {labels: {app: floodmark}}
    spec:
      terminationGracePeriodSeconds: 120
      shareProcessNamespace: true  # Process 1 would ignore SIGTERM.
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001  # A new volume belongs to root, and this lets the job write to it.
        fsGroupChangePolicy: OnRootMismatch
      containers:
        - name: floodmark
          image: YOUR_IMAGE
          command: [floodmark, run, "kafka://kafka:9092/clicks", --job, /job/job.toml, --follow,
                    --kafka-config, /secret/kafka.properties, --out, /data/out, --checkpoint, /data/saved,
                    --log-format, json, --metrics-port, "9464", --metrics-host, 0.0.0.0]
          ports: [{name: metrics, containerPort: 9464}]
          volumeMounts:
            - {name: data, mountPath: /data}
            - {name: job, mountPath: /job}
            - {name: secret, mountPath: /secret}
      volumes:
        - {name: job, configMap: {name: floodmark-job}}
        - {name: secret, secret: {secretName: floodmark-kafka}}
  volumeClaimTemplates:
    - metadata: {name: data}
      spec: {accessModes: [ReadWriteOnce], resources: {requests: {storage: 10Gi}}}
