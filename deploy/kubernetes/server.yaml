# One server, as the Service `snug`. It needs the ConfigMap and the Secret that docs/deploying.md makes.
apiVersion: v1
kind: Service
metadata:
  name: snug
spec:
  selector: {app: snug, role: server}
  ports:
    - {name: http, port: 8000, targetPort: http}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: snug-cache
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests: {storage: 100Gi}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: snug
spec:
  replicas: 1
  strategy: {type: Recreate}  # The old pod holds the GPU and the volume.
  progressDeadlineSeconds: 3900
  selector:
    matchLabels: {app: snug, role: server}
  template:
    metadata:
      labels: {app: snug, role: server}
    spec:
      # That is 5 seconds for traffic to move away, 25 for open requests, and 15 to spare.
      terminationGracePeriodSeconds: 45
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: snug
          image: snug:latest  # Name your own copy of deploy/Dockerfile's image.
          args:
            - serve
            - $(MODEL)
            - --host=0.0.0.0
          env:
            - name: MODEL
              valueFrom: {configMapKeyRef: {name: snug, key: model}}
            - name: SNUG_API_KEY
              valueFrom: {secretKeyRef: {name: snug, key: api-key}}
            - name: HF_TOKEN
              valueFrom: {secretKeyRef: {name: snug, key: hf-token, optional: true}}
          ports:
            - {name: http, containerPort: 8000}
          resources:
            # Snug plans within the limit on memory, so all of that is requested.
            requests: {cpu: "8", memory: 64Gi}
            limits: {memory: 64Gi, nvidia.com/gpu: 1}
          # The port opens once the model is ready. The first start has an hour, since it downloads the model.
          startupProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 10
            failureThreshold: 360
          readinessProbe:
            httpGet: {path: /health, port: http}
            timeoutSeconds: 5
          # This route waits up to 30 seconds for a token.
          livenessProbe:
            httpGet: {path: /health_generate, port: http}
            periodSeconds: 60
            timeoutSeconds: 35
            failureThreshold: 5
          lifecycle:
            preStop: {exec: {command: [sleep, "5"]}}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: cache, mountPath: /cache}
            - {name: tmp, mountPath: /tmp}
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - {name: cache, persistentVolumeClaim: {claimName: snug-cache}}
        - {name: tmp, emptyDir: {}}
        - {name: shm, emptyDir: {medium: Memory, sizeLimit: 2Gi}}
