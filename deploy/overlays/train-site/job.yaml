apiVersion: batch/v1
kind: Job
metadata:
  name: train
spec:
  template:
    spec:
      containers:
        - name: train
          # Any text will do for a trial.
          args: [two_sites.py, --text=transformer.py]
          envFrom:
            # THRESHER_SERVERS, and any other variables of the site.
            - configMapRef:
                name: thresher-site
          env:
            - name: THRESHER_KEY
              value: /run/thresher/worker.key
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
