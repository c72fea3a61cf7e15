{{- if .Values.networkPolicy.enabled }}
{{- $labels := include "thresher.labels" . | fromYaml }}
{{- $keeper := merge (dict "thresher/shard" (printf "%s-0" .Release.Name)) $labels | dict "matchLabels" | toYaml }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ .Release.Name }}
  labels:
    {{- include "thresher.labels" . | nindent 4 }}
spec:
  podSelector:
    matchLabels:
      {{- include "thresher.labels" . | nindent 6 }}
  # A shard opens no connections, so it is allowed none.
  policyTypes: [Ingress, Egress]
  ingress:
    - ports:
        - port: 7470
      {{- /* A connection from outside may arrive with any address, so only the keys guard it. */}}
      {{- if not .Values.external.enabled }}
      from:
        {{- toYaml .Values.networkPolicy.workers | nindent 8 }}
        {{- if include "thresher.keeps" . }}
        - podSelector:
            {{- $keeper | nindent 12 }}
        {{- end }}
      {{- end }}
    - ports:
        - port: 7471
      from:
        {{- toYaml .Values.networkPolicy.scrapers | nindent 8 }}
{{- if include "thresher.keeps" . }}
---
# The keeper connects to the shards, under the names that a job's workers use.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ .Release.Name }}-keeper
  labels:
    {{- include "thresher.labels" . | nindent 4 }}
spec:
  podSelector:
    {{- $keeper | nindent 4 }}
  policyTypes: [Egress]
  egress:
    # Clusters differ in where their DNS is.
    - ports:
        - {port: 53, protocol: UDP}
        - {port: 53, protocol: TCP}
    - ports:
        - port: 7470
      {{- if not .Values.external.enabled }}
      to:
        - podSelector:
            matchLabels:
              {{- include "thresher.labels" . | nindent 14 }}
      {{- else if .Values.external.firstNodePort }}
        - port: {{ int .Values.external.firstNodePort }}
          endPort: {{ add .Values.external.firstNodePort .Values.shards -1 }}
      {{- else if eq .Values.external.type "NodePort" }}
        # The range from which Kubernetes chooses by default.
        - port: 30000
          endPort: 32767
      {{- end }}
{{- end }}
{{- end }}
