# A daemon on each GPU node, and a training job that uses it. Snapshots outlive the job's pods.
# It needs the image of the Dockerfile beside it, and a ReadWriteMany claim named checkpoints.
# Without the DaemonSet, drop the job's hostPID, hostIPC, DCPD_ADDRESS, DCPD_PEER_HOST and socket
# volume, and start its command with `dcpctl run --`.
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: dcpd
spec:
  selector:
    matchLabels: {app: dcpd}
  # A restart fails the calls that are under way, so the operator chooses its moment.
  updateStrategy: {type: OnDelete}
  template:
    metadata:
      labels: {app: dcpd}
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "7422"}
    spec:
      nodeSelector: {nvidia.com/gpu.present: "true"}
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
      # Daemons reach each other at their nodes' addresses, on ports that they choose.
      hostNetwork: true
      dnsPolicy: ClusterFirstWithHostNet
      # For CUDA IPC. Without these, here and in the job, trainers copy their GPU shards themselves.
      hostPID: true
      hostIPC: true
      # SIGTERM starts the flush, which must end within this.
      terminationGracePeriodSeconds: 660
      initContainers:
        - name: give-the-folder-to-the-user
          image: dcpd-train:local
          command: [chown, "1000:1000", /run/dcpd]
          securityContext: {runAsUser: 0}
          volumeMounts:
            - {name: socket, mountPath: /run/dcpd}
      containers:
        - name: dcpd
          image: dcpd-train:local
          # Folders reach the daemon as open descriptors, so it mounts no checkpoints.
          command: [dcpd, --listen, "unix:/run/dcpd/dcpd.sock"]
          env:
            - {name: DCPD_MEMORY, value: 80%}
            - {name: DCPD_METRICS_LISTEN, value: "0.0.0.0:7422"}
            - name: DCPD_NODE
              valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
            # The daemon sees every GPU, and takes none from the scheduler.
            - {name: NVIDIA_VISIBLE_DEVICES, value: all}
          resources:
            requests: {cpu: "2", memory: 256Gi}
            limits: {memory: 256Gi}
          # A daemon serves one user: the job's.
          securityContext: {runAsUser: 1000, runAsGroup: 1000, allowPrivilegeEscalation: false}
          readinessProbe:
            exec: {command: [dcpctl, status, --address, "unix:/run/dcpd/dcpd.sock"]}
            timeoutSeconds: 10
          volumeMounts:
            - {name: socket, mountPath: /run/dcpd}
      volumes:
        - name: socket
          hostPath: {path: /run/dcpd, type: DirectoryOrCreate}
---
apiVersion: v1
kind: Service
metadata:
  name: train
spec:
  clusterIP: None
  selector: {job-name: train}
  publishNotReadyAddresses: true
---
apiVersion: batch/v1
kind: Job
metadata:
  name: train
spec:
  completionMode: Indexed
  completions: 2
  parallelism: 2
  backoffLimit: 100
  template:
    spec:
      subdomain: train
      restartPolicy: Never
      hostPID: true
      hostIPC: true
      containers:
        - name: train
          image: dcpd-train:local
          command: [torchrun, --nnodes=2, --nproc-per-node=8, "--node-rank=$(NODE_RANK)",
                    --master-addr=train-0.train, --master-port=29500, train.py, /checkpoints/run]
          env:
            - name: NODE_RANK
              valueFrom:
                fieldRef: {fieldPath: "metadata.annotations['batch.kubernetes.io/job-completion-index']"}
            - {name: DCPD_JOB, value: train}
            - {name: DCPD_ADDRESS, value: "unix:/run/dcpd/dcpd.sock"}
            # The daemon is at the node's address, not the pod's.
            - name: DCPD_PEER_HOST
              valueFrom: {fieldRef: {fieldPath: status.hostIP}}
          resources:
            # Staging buffers count against the cgroup that first touches them, which can be this one.
            limits: {nvidia.com/gpu: "8", memory: 768Gi}
          securityContext: {runAsUser: 1000, runAsGroup: 1000, allowPrivilegeEscalation: false}
          volumeMounts:
            - {name: socket, mountPath: /run/dcpd}
            - {name: checkpoints, mountPath: /checkpoints}
      volumes:
        - name: socket
          hostPath: {path: /run/dcpd, type: Directory}
        - name: checkpoints
          persistentVolumeClaim: {claimName: checkpoints}
