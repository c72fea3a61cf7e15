{{- /* Not headless: a fixed address cannot go stale in a DNS cache. */}}
{{- range $index := until (int .Values.shards) }}
{{- $shard := printf "%s-%d" $.Release.Name $index }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ $shard }}
  labels:
    {{- include "thresher.labels" $ | nindent 4 }}
spec:
  # Workers look names up as IPv4.
  ipFamilies: [IPv4]
  selector:
    {{- include "thresher.labels" $ | nindent 4 }}
    thresher/shard: {{ $shard }}
  ports:
    - name: shard
      port: 7470
      targetPort: shard
{{- end }}
