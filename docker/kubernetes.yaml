# One server on two Atlas A2 cards: `kubectl apply -f docker/kubernetes.yaml`.
# Push the image of Dockerfile.npu to your registry first, and take the arguments from `plan`.
# For NVIDIA, use the image of Dockerfile.cuda and the resource nvidia.com/gpu.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: vllm-ext-ascend-cache
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests: {storage: 200Gi}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: vllm-ext-ascend
spec:
  replicas: 1
  # A new pod needs the old one's cards and volume.
  strategy: {type: Recreate}
  progressDeadlineSeconds: 3900
  selector:
    matchLabels: {app: vllm-ext-ascend}
  template:
    metadata:
      labels: {app: vllm-ext-ascend}
    spec:
      # A Service's variables would begin with VLLM_, and vLLM warns of those that it does not know.
      enableServiceLinks: false
      containers:
        - name: server
          image: vllm-ext-ascend:npu-a2
          args: [serve, Qwen/Qwen3-32B, --tensor-parallel-size, "2"]
          # The secret may hold HF_TOKEN, HF_ENDPOINT, HF_HUB_OFFLINE and VLLM_API_KEY.
          envFrom:
            - secretRef: {name: vllm-ext-ascend, optional: true}
          ports:
            - {name: http, containerPort: 8000}
          resources:
            # Huawei's device plugin offers this resource, and its runtime mounts the driver.
            limits: {huawei.com/Ascend910: 2}
          # The first start downloads and compiles the model, and is given an hour.
          startupProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 10
            failureThreshold: 360
          readinessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 10
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 20
            timeoutSeconds: 10
            failureThreshold: 6
          volumeMounts:
            - {name: cache, mountPath: /root/.cache}
            - {name: shared-memory, mountPath: /dev/shm}
      volumes:
        # It keeps both hubs' downloads and vLLM's compiled graphs.
        - name: cache
          persistentVolumeClaim: {claimName: vllm-ext-ascend-cache}
        - name: shared-memory
          emptyDir: {medium: Memory, sizeLimit: 16Gi}
---
apiVersion: v1
kind: Service
metadata:
  name: vllm-ext-ascend
spec:
  selector: {app: vllm-ext-ascend}
  ports:
    - {name: http, port: 8000, targetPort: http}
