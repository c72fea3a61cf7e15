# Gives the pods the names train-0.train, train-1.train and so on.
apiVersion: v1
kind: Service
metadata:
  name: train
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    batch.kubernetes.io/job-name: train
---
apiVersion: batch/v1
kind: Job
metadata:
  name: train
spec:
  completionMode: Indexed
  # The number of pods. kustomization.yaml copies it to parallelism and PET_NNODES.
  completions: 2
  parallelism: 2
  # When one pod fails, they all do, and each counts.
  backoffLimit: 6
  podReplacementPolicy: Failed
  template:
    spec:
      subdomain: train
      restartPolicy: Never
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        fsGroup: 65532
        seccompProfile:
          type: RuntimeDefault
      containers:
        - name: train
          image: thresher-train:cpu
          command: [torchrun]
          args: [cnn.py, --steps=20000]
          env:
            # torchrun reads each of its flags from PET_<FLAG>.
            - name: PET_NNODES
              value: "2"
            - name: PET_NPROC_PER_NODE
              value: "1"
            - name: PET_NODE_RANK
              valueFrom:
                fieldRef:
                  fieldPath: metadata.annotations['batch.kubernetes.io/job-completion-index']
            - name: PET_MASTER_ADDR
              value: train-0.train
            - name: OMP_NUM_THREADS
              value: "1"
            - name: THRESHER_JOB
              valueFrom:
                fieldRef:
                  fieldPath: metadata.labels['batch.kubernetes.io/job-name']
          resources:
            requests:
              cpu: "1"
              memory: 2Gi
            limits:
              memory: 2Gi
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          volumeMounts:
            - name: tmp
              mountPath: /tmp
            - name: shm
              mountPath: /dev/shm
      volumes:
        - name: tmp
          emptyDir: {}
        - name: shm
          emptyDir:
            medium: Memory
