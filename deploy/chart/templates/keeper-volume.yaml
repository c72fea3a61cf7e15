{{- if and (include "thresher.keeps" .) (not .Values.keeper.existingClaim) }}
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: {{ include "thresher.keeperClaim" . }}
  labels:
    {{- include "thresher.labels" . | nindent 4 }}
  annotations:
    # It holds trained models, so Helm never deletes it. A release of the same name takes it back.
    helm.sh/resource-policy: keep
spec:
  accessModes: [ReadWriteOnce]
  {{- with .Values.keeper.storageClassName }}
  storageClassName: {{ quote . }}
  {{- end }}
  resources:
    requests:
      storage: {{ .Values.keeper.size }}
{{- end }}
