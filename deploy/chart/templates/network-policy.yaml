{{- if .Values.networkPolicy.enabled }}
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
      from:
        {{- toYaml .Values.networkPolicy.workers | nindent 8 }}
    - ports:
        - port: 7471
      from:
        {{- toYaml .Values.networkPolicy.scrapers | nindent 8 }}
{{- end }}
