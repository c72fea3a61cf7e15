{{- /* Not a StatefulSet, which would not replace a pod whose node is unreachable. */}}
{{- range $index := until (int .Values.shards) }}
{{- $shard := printf "%s-%d" $.Release.Name $index }}
{{- $keeps := and (eq $index 0) (include "thresher.keeps" $) }}
{{- with $ }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $shard }}
  labels:
    {{- include "thresher.labels" . | nindent 4 }}
spec:
  # Two pods under one name would split a job's workers between them.
  replicas: 1
  strategy:
    type: Recreate
  selector:
    matchLabels:
      {{- include "thresher.labels" . | nindent 6 }}
      thresher/shard: {{ $shard }}
  template:
    metadata:
      labels:
        {{- include "thresher.labels" . | nindent 8 }}
        thresher/shard: {{ $shard }}
        {{- with .Values.podLabels }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
      {{- with .Values.podAnnotations }}
      annotations:
        {{- toYaml . | nindent 8 }}
      {{- end }}
    spec:
      automountServiceAccountToken: false
      # Service links would set THRESHER_* variables, which the program reads as flags.
      enableServiceLinks: false
      terminationGracePeriodSeconds: 10
      securityContext:
        {{- toYaml .Values.podSecurityContext | nindent 8 }}
      containers:
        - name: shard
          image: {{ printf "%s:%s" .Values.image.repository (.Values.image.tag | default .Chart.AppVersion) | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          args:
            - serve
            - --listen=0.0.0.0:7470
            - --metrics-listen=0.0.0.0:7471
            - --key=/run/thresher/shard.key
            - --allowed-keys=/run/thresher/allowed.pub
            {{- if $keeps }}
            # Not the volume's top, which may hold lost+found.
            - --keep=/var/lib/thresher/jobs
            - --keep-bytes={{ include "thresher.keepBytes" . }}
            {{- end }}
            {{- range .Values.extraArgs }}
            - {{ quote . }}
            {{- end }}
          ports:
            - name: shard
              containerPort: 7470
            - name: metrics
              containerPort: 7471
          # Jobs wait until the Service has an endpoint, so this asks often.
          readinessProbe:
            httpGet: {path: /healthz, port: metrics}
            periodSeconds: 1
            timeoutSeconds: 3
            failureThreshold: 10
          livenessProbe:
            httpGet: {path: /healthz, port: metrics}
            periodSeconds: 5
            timeoutSeconds: 3
            failureThreshold: 4
          resources:
            {{- $resources := deepCopy (.Values.resources | default dict) }}
            {{- if $keeps }}
            {{- $resources = mergeOverwrite $resources (.Values.keeper.resources | default dict) }}
            {{- end }}
            {{- toYaml $resources | nindent 12 }}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          terminationMessagePolicy: FallbackToLogsOnError
          # With subPath, changes to the Secret would not arrive.
          volumeMounts:
            - name: keys
              mountPath: /run/thresher
              readOnly: true
            {{- if $keeps }}
            - name: keeper
              mountPath: /var/lib/thresher
            {{- end }}
      volumes:
        - name: keys
          secret:
            secretName: {{ include "thresher.keysSecret" . }}
            defaultMode: 288 # 0440
        {{- if $keeps }}
        - name: keeper
          persistentVolumeClaim:
            claimName: {{ include "thresher.keeperClaim" . | quote }}
        {{- end }}
      # Only preferences, so that a shard returns even if one node is left. Nodes are not a second
      # spread constraint, which the scheduler would ignore where they have no zone.
      affinity:
        podAntiAffinity:
          preferredDuringSchedulingIgnoredDuringExecution:
            - weight: 100
              podAffinityTerm:
                topologyKey: kubernetes.io/hostname
                labelSelector:
                  matchLabels:
                    {{- include "thresher.labels" . | nindent 20 }}
      topologySpreadConstraints:
        - topologyKey: topology.kubernetes.io/zone
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              {{- include "thresher.labels" . | nindent 14 }}
      # The default of 300 s would use up the workers' whole timeout.
      tolerations:
        {{- range list "unreachable" "not-ready" }}
        - key: node.kubernetes.io/{{ . }}
          operator: Exists
          effect: NoExecute
          tolerationSeconds: {{ int $.Values.nodeLossSeconds }}
        {{- end }}
        {{- with .Values.tolerations }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
      {{- range $field := list "nodeSelector" "priorityClassName" "imagePullSecrets" }}
      {{- if get $.Values $field }}
      {{- pick $.Values $field | toYaml | nindent 6 }}
      {{- end }}
      {{- end }}
{{- end }}
{{- end }}
