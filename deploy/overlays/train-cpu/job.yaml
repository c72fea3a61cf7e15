# All that a training pod needs in order to use the shards.
apiVersion: batch/v1
kind: Job
metadata:
  name: train
spec:
  template:
    spec:
      containers:
        - name: train
          envFrom:
            - configMapRef:
                name: thresher-servers
          env:
            - name: THRESHER_KEY
              value: /run/thresher/worker.key
            # A file, and mounted without subPath, so that workers can follow a change of key.
            - name: THRESHER_SERVER_KEYS
              value: /run/thresher/shard.pub
          volumeMounts:
            - name: keys
              mountPath: /run/thresher
              readOnly: true
      volumes:
        - name: keys
          secret:
            secretName: thresher-worker-keys
            defaultMode: 288 # 0440
