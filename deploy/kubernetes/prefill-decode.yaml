# A prefill and a decode node behind vllm-router, as the Service `snug-router`. They need the ConfigMap and the Secret
# that docs/deploying.md makes.
apiVersion: v1
kind: Service
metadata:
  name: snug-router
spec:
  selector: {app: snug, role: router}
  ports:
    - {name: http, port: 8000, targetPort: http}
---
# This gives each node a name of its own, such as snug-prefill-0.snug-nodes.
apiVersion: v1
kind: Service
metadata:
  name: snug-nodes
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {app: snug, role: node}
  ports:
    - {name: http, port: 8000, targetPort: http}
---
# NIXL asks for no key and takes any free port, so only other nodes may reach more than a node's HTTP port.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: snug-nodes
spec:
  podSelector:
    matchLabels: {app: snug, role: node}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {app: snug, role: node}
    - ports:
        - port: http
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: snug-router
spec:
  replicas: 1
  progressDeadlineSeconds: 3900
  selector:
    matchLabels: {app: snug, role: router}
  template:
    metadata:
      labels: {app: snug, role: router}
    spec:
      terminationGracePeriodSeconds: 45
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: router
          image: snug:latest  # Name your own copy of deploy/Dockerfile's image.
          command: [python, /source/router.py]
          args:
            - --host=0.0.0.0
            - --port=8000
            - --vllm-pd-disaggregation
            - --prefill=http://snug-prefill-0.snug-nodes:8000
            - --decode=http://snug-decode-0.snug-nodes:8000
            - --worker-startup-timeout-secs=3600
            - --worker-startup-check-interval=5
          env:
            # The router sends the nodes this key.
            - name: OPENAI_API_KEY
              valueFrom: {secretKeyRef: {name: snug, key: api-key}}
          ports:
            - {name: http, containerPort: 8000}
          resources:
            requests: {cpu: "1", memory: 1Gi}
            limits: {memory: 4Gi}
          # The port opens once the nodes are ready. These routes need the key, which httpGet cannot take from a Secret.
          startupProbe:
            exec: {command: [python, /source/probe.py, /liveness]}
            timeoutSeconds: 10
            periodSeconds: 10
            failureThreshold: 360
          readinessProbe:
            exec: {command: [python, /source/probe.py, /readiness]}
            timeoutSeconds: 10
          livenessProbe:
            exec: {command: [python, /source/probe.py, /liveness]}
            timeoutSeconds: 10
          lifecycle:
            preStop: {exec: {command: [sleep, "5"]}}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: snug-prefill
spec:
  replicas: 1
  serviceName: snug-nodes
  podManagementPolicy: Parallel
  selector:
    matchLabels: {app: snug, role: node, phase: prefill}
  template:
    metadata:
      labels: {app: snug, role: node, phase: prefill}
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
            - --role=prefill
            - --transfer-devices=eth0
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
        - {name: tmp, emptyDir: {}}
        - {name: shm, emptyDir: {medium: Memory, sizeLimit: 2Gi}}
  volumeClaimTemplates:
    - metadata:
        name: cache
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 100Gi}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: snug-decode
spec:
  replicas: 1
  serviceName: snug-nodes
  podManagementPolicy: Parallel
  selector:
    matchLabels: {app: snug, role: node, phase: decode}
  template:
    metadata:
      labels: {app: snug, role: node, phase: decode}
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
            - --role=decode
            - --transfer-devices=eth0
            - --prefill-peers=http://snug-prefill-0.snug-nodes:8000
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
        - {name: tmp, emptyDir: {}}
        - {name: shm, emptyDir: {medium: Memory, sizeLimit: 2Gi}}
  volumeClaimTemplates:
    - metadata:
        name: cache
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 100Gi}
