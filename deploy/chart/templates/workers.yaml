{{/* Not the shards' labels, by which their NetworkPolicy and disruption budget select. */}}
{{- define "thresher.workerLabels" -}}
app.kubernetes.io/name: thresher-worker
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{/* The part of a Job that Kubernetes lets nobody change. */}}
{{- define "thresher.fixedWorkerSpec" -}}
{{- with .Values.workers -}}
# With a limit for each index, each worker also has its own back-off. Otherwise a drain of seven
# workers would keep all of them away for ten minutes.
completionMode: Indexed
backoffLimitPerIndex: {{ int .retries }}
podFailurePolicy:
  rules:
    - action: Ignore
      onPodConditions:
        - {type: DisruptionTarget, status: "True"}
    # SIGTERM, as when somebody deletes the pod.
    - action: Ignore
      onExitCodes: {operator: In, values: [143]}
template:
  metadata:
    labels:
      {{- include "thresher.workerLabels" $ | nindent 6 }}
  spec:
    restartPolicy: Never
    automountServiceAccountToken: false
    enableServiceLinks: false
    # As process 1, a program would ignore SIGTERM until it had set a handler.
    shareProcessNamespace: true
    securityContext:
      {{- toYaml $.Values.podSecurityContext | nindent 6 }}
    containers:
      - name: train
        image: {{ .image | quote }}
        command: {{ toJson .command }}
        args: {{ toJson .args }}
        env:
          # Not from the ConfigMap, where a change would reach only the pods that start later.
          - {name: THRESHER_SERVERS, value: {{ include "thresher.servers" $ | quote }}}
          - {name: THRESHER_JOB, value: {{ .job | quote }}}
          - {name: THRESHER_KEY, value: /run/thresher/worker.key}
          - {name: THRESHER_SERVER_KEYS, value: /run/thresher/shard.pub}
          - {name: OMP_NUM_THREADS, value: "1"}
        resources:
          {{- toYaml .resources | nindent 10 }}
        securityContext:
          allowPrivilegeEscalation: false
          readOnlyRootFilesystem: true
          capabilities:
            drop: [ALL]
        terminationMessagePolicy: FallbackToLogsOnError
        volumeMounts:
          - {name: keys, mountPath: /run/thresher, readOnly: true}
          - {name: tmp, mountPath: /tmp}
    volumes:
      - name: keys
        secret:
          secretName: {{ .keysSecret | default (printf "%s-worker-keys" $.Release.Name) }}
          defaultMode: 288 # 0440
      - name: tmp
        emptyDir: {}
    imagePullSecrets: {{ toJson $.Values.imagePullSecrets }}
    nodeSelector: {{ toJson .nodeSelector }}
    tolerations: {{ toJson .tolerations }}
{{- end }}
{{- end }}

{{- with .Values.workers }}
{{- if .enabled }}
{{- $fixed := include "thresher.fixedWorkerSpec" $ }}
apiVersion: batch/v1
kind: Job
metadata:
  # A change to the fixed part makes a new Job, whose workers resume from the keeper.
  name: {{ trunc 40 $.Release.Name | trimSuffix "-" }}-workers-{{ list $.Release.Name (fromYaml $fixed) | toJson | sha256sum | trunc 8 }}
  labels:
    {{- include "thresher.workerLabels" $ | nindent 4 }}
spec:
  # A Job of no completions would be complete at once, and for good.
  completions: {{ max .replicas 1 }}
  parallelism: {{ max .replicas 1 }}
  suspend: {{ eq (int .replicas) 0 }}
  {{- $fixed | nindent 2 }}
{{- end }}
{{- end }}
