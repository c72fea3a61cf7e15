{{/* On every object, and selects all of the release's shards. */}}
{{- define "thresher.labels" -}}
app.kubernetes.io/name: thresher
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{/* Every shard's name, as a range that thresher expands. */}}
{{- define "thresher.hosts" -}}
{{ printf "%s-{0..%d}" .Release.Name (sub .Values.shards 1) }}
{{- end }}

{{- define "thresher.keysSecret" -}}
{{ .Values.keysSecret | default (printf "%s-shard-keys" .Release.Name) }}
{{- end }}

{{/* The labels of an object that Prometheus must select. */}}
{{- define "thresher.monitoringLabels" -}}
{{ merge (include "thresher.labels" . | fromYaml) .Values.monitoring.labels | toYaml }}
{{- end }}
