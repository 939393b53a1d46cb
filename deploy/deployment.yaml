# vLLM servers that follow a trainer over TCP, and get no traffic until they hold its weights.
# First: kubectl create secret generic ckptsync --from-literal=token="$(openssl rand -hex 32)"
apiVersion: apps/v1
kind: Deployment
metadata:
  name: rollout
spec:
  replicas: 2
  selector:
    matchLabels: {app: rollout}
  strategy:
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1} # needs no spare GPU
  template:
    metadata:
      labels: {app: rollout}
    spec:
      enableServiceLinks: false # a Service named vllm would set VLLM_PORT
      containers:
        - name: vllm
          image: ckptsync:0.1.0
          args:
            - serve
            - HuggingFaceTB/SmolLM2-135M-Instruct
            - --from=tcp://trainer:5557
            - --load-format=dummy # the first sync brings the weights, so none are downloaded
            - --port=8000
          env:
            - name: CKPTSYNC_TOKEN
              valueFrom:
                secretKeyRef: {name: ckptsync, key: token}
            - {name: VLLM_NO_USAGE_STATS, value: "1"}
          ports:
            - {name: http, containerPort: 8000}
          # /health gives 503 until the server holds current weights. The trainer must not wait for that.
          readinessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 2
            timeoutSeconds: 5
          # So these two must not ask it, or a pod that waits for its trainer would be restarted for ever.
          startupProbe:
            httpGet: {path: /version, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: 360
          livenessProbe:
            httpGet: {path: /version, port: http}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          resources: # memory includes the mirror: up to twice the FP8 weights
            requests: {cpu: "4", memory: 16Gi, nvidia.com/gpu: 1}
            limits: {memory: 16Gi, nvidia.com/gpu: 1}
          volumeMounts:
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - name: shm
          emptyDir: {medium: Memory, sizeLimit: 2Gi}
---
apiVersion: v1
kind: Service
metadata:
  name: rollout
spec:
  selector: {app: rollout}
  ports:
    - {name: http, port: 8000, targetPort: http}
---
# Your pod with the label app: trainer and the same token, which opens Publisher("tcp://*:5557").
apiVersion: v1
kind: Service
metadata:
  name: trainer
spec:
  selector: {app: trainer}
  ports:
    - {name: weights, port: 5557}
