# The GRPO loop on a Ray cluster of its own: one GPU for the trainer, and one for each of two replicas.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: ckptsync-grpo
spec:
  entrypoint: python3 -m deploy.grpo_ray --replicas 2
  shutdownAfterJobFinishes: true
  ttlSecondsAfterFinished: 600 # time to copy the metrics from the head
  rayClusterSpec:
    rayVersion: "2.61.0"
    # Only this guards the weights. KubeRay makes the token, and gives it to each pod.
    authOptions:
      mode: token
    headGroupSpec:
      rayStartParams:
        num-cpus: "0"
        disable-usage-stats: "true"
      template:
        spec:
          containers:
            - name: ray-head
              image: ckptsync:0.1.0
              resources:
                requests: {cpu: "2", memory: 8Gi}
                limits: {cpu: "2", memory: 8Gi}
    workerGroupSpecs:
      - groupName: gpu
        replicas: 3
        minReplicas: 3
        maxReplicas: 3
        rayStartParams:
          object-store-memory: "4000000000" # room for a whole update, or Ray spills it to disk
        template:
          spec:
            containers:
              - name: ray-worker
                image: ckptsync:0.1.0
                env:
                  - {name: VLLM_NO_USAGE_STATS, value: "1"}
                resources:
                  requests: {cpu: "4", memory: 24Gi, nvidia.com/gpu: 1}
                  limits: {cpu: "4", memory: 24Gi, nvidia.com/gpu: 1}
