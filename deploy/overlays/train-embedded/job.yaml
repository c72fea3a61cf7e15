# The chart's PodMonitor finds embedded shards by this label and this port's name.
apiVersion: batch/v1
kind: Job
metadata:
  name: train
spec:
  template:
    metadata:
      labels:
        thresher/embedded: "true"
    spec:
      containers:
        - name: train
          env:
            - name: THRESHER_INTERFACE
              valueFrom:
                fieldRef:
                  fieldPath: status.podIP
            - name: THRESHER_METRICS_PORT
              value: "7471"
          ports:
            - name: shard-metrics
              containerPort: 7471
