{{/* On every object, and selects all of the release's shards. */}}
{{- define "thresher.labels" -}}
app.kubernetes.io/name: thresher
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{/* Every shard's name, as a range that thresher expands. */}}
{{- define "thresher.hosts" -}}
{{ printf "%s-{0..%d}" .Release.Name (sub .Values.shards 1) }}
{{- end }}

{{/* The list of shards that pods in the release's namespace use. */}}
{{- define "thresher.servers" -}}
{{- $outside := and .Values.external.enabled .Values.external.servers -}}
{{ $outside | default (printf "%s:7470" (include "thresher.hosts" .)) }}
{{- end }}

{{- define "thresher.keysSecret" -}}
{{ .Values.keysSecret | default (printf "%s-shard-keys" .Release.Name) }}
{{- end }}

{{/* Empty unless the first shard runs the keeper. */}}
{{- define "thresher.keeps" -}}
{{- $setting := toString .Values.keeper.enabled }}
{{- if or (eq $setting "true") (and (eq $setting "auto") .Values.workers.enabled) }}true{{ end }}
{{- end }}

{{- define "thresher.keeperClaim" -}}
{{ .Values.keeper.existingClaim | default (printf "%s-keeper" .Release.Name) }}
{{- end }}

{{/* Nine tenths of the volume, since its file system needs room too. */}}
{{- define "thresher.keepBytes" -}}
{{- $size := .Values.keeper.size }}
{{- $mebibytes := get (dict "Mi" 1 "Gi" 1024 "Ti" 1048576) (trunc -2 $size) | mul (regexFind "[0-9]+" $size | atoi) -}}
{{ div (mul $mebibytes 9) 10 | max 1 }}MiB
{{- end }}

{{/* The labels of an object that Prometheus must select. */}}
{{- define "thresher.monitoringLabels" -}}
{{ merge (include "thresher.labels" . | fromYaml) .Values.monitoring.labels | toYaml }}
{{- end }}
