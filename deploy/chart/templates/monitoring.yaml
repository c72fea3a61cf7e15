{{- /* Dashboards and alerts know a target by the labels service, shard and namespace. */}}
{{- with .Values.monitoring }}
{{- if .enabled }}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ $.Release.Name }}
  labels:
    {{- include "thresher.monitoringLabels" $ | nindent 4 }}
spec:
  selector:
    matchLabels:
      {{- include "thresher.labels" $ | nindent 6 }}
  podMetricsEndpoints:
    - port: metrics
      interval: {{ .interval }}
      relabelings:
        - {targetLabel: service, replacement: thresher}
        - {targetLabel: shard, sourceLabels: [__meta_kubernetes_pod_label_thresher_shard]}
        - {targetLabel: namespace, sourceLabels: [__meta_kubernetes_namespace]}
{{- if .embedded.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ $.Release.Name }}-embedded
  labels:
    {{- include "thresher.monitoringLabels" $ | nindent 4 }}
spec:
  {{- with .embedded.namespaces }}
  namespaceSelector:
    matchNames: {{ toJson . }}
  {{- end }}
  selector:
    matchLabels:
      thresher/embedded: "true"
  podMetricsEndpoints:
    - port: shard-metrics
      interval: {{ .interval }}
      relabelings:
        - {targetLabel: service, replacement: thresher-embedded}
        - {targetLabel: shard, sourceLabels: [__meta_kubernetes_pod_name]}
        - {targetLabel: namespace, sourceLabels: [__meta_kubernetes_namespace]}
{{- end }}
{{- if .alerts.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ $.Release.Name }}
  labels:
    {{- include "thresher.monitoringLabels" $ | nindent 4 }}
spec:
  {{- $.Files.Get "files/alerts.yaml" | trim | nindent 2 }}
{{- end }}
{{- if .dashboards.enabled }}
{{- range $name := list "job" "fleet" }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ $.Release.Name }}-dashboard-{{ $name }}
  labels:
    {{- merge (include "thresher.labels" $ | fromYaml) $.Values.monitoring.dashboards.labels | toYaml | nindent 4 }}
data:
  thresher-{{ $name }}.json: |
    {{- $.Files.Get (printf "files/%s.json" $name) | trim | nindent 4 }}
{{- end }}
{{- end }}
{{- end }}
{{- end }}
