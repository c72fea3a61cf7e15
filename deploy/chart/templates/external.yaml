{{- with .Values.external }}
{{- if .enabled }}
{{- range $.Values.extraArgs }}
{{- if regexMatch "^--(insecure|key|allowed-keys)(=|$)" . }}
{{- fail (printf "external.enabled needs the keys of the Secret %s; take %s out of extraArgs" (include "thresher.keysSecret" $) (regexFind "^[^=]*" .)) }}
{{- end }}
{{- end }}
{{- if and .sourceRanges (ne .type "LoadBalancer") }}
{{- fail "external.sourceRanges has no effect on a NodePort; use a LoadBalancer, or the nodes' firewall" }}
{{- end }}
{{- range $index := until (int $.Values.shards) }}
{{- $shard := printf "%s-%d" $.Release.Name $index }}
{{- with $.Values.external }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ $shard }}-external
  labels:
    {{- include "thresher.labels" $ | nindent 4 }}
  {{- with .annotations }}
  annotations:
    {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  type: {{ .type }}
  ipFamilies: [IPv4]
  {{- with .sourceRanges }}
  loadBalancerSourceRanges: {{ toJson . }}
  {{- end }}
  selector:
    {{- include "thresher.labels" $ | nindent 4 }}
    thresher/shard: {{ $shard }}
  ports:
    - name: shard
      port: 7470
      targetPort: shard
      {{- with .firstNodePort }}
      nodePort: {{ add . $index }}
      {{- end }}
{{- end }}
{{- end }}
{{- end }}
{{- end }}
