# For the environment of training pods in this namespace.
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ .Release.Name }}-servers
  labels:
    {{- include "thresher.labels" . | nindent 4 }}
data:
  THRESHER_SERVERS: {{ include "thresher.servers" . | quote }}
