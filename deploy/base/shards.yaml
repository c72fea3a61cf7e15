# Made by scripts/render-deploy. Do not edit.
---
# Source: thresher/templates/network-policy.yaml
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: thresher
  labels:
    app.kubernetes.io/name: thresher
    app.kubernetes.io/instance: "thresher"
spec:
  podSelector:
    matchLabels:
      app.kubernetes.io/name: thresher
      app.kubernetes.io/instance: "thresher"
  # A shard opens no connections, so it is allowed none.
  policyTypes: [Ingress, Egress]
  ingress:
    - ports:
        - port: 7470
      from:
        - podSelector: {}
    - ports:
        - port: 7471
      from:
        - podSelector: {}
        - namespaceSelector:
            matchLabels:
              kubernetes.io/metadata.name: monitoring

---
# Source: thresher/templates/disruption-budget.yaml
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: thresher
  labels:
    app.kubernetes.io/name: thresher
    app.kubernetes.io/instance: "thresher"
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      app.kubernetes.io/name: thresher
      app.kubernetes.io/instance: "thresher"

---
# Source: thresher/templates/servers.yaml
# For the environment of training pods in this namespace.
apiVersion: v1
kind: ConfigMap
metadata:
  name: thresher-servers
  labels:
    app.kubernetes.io/name: thresher
    app.kubernetes.io/instance: "thresher"
data:
  THRESHER_SERVERS: "thresher-{0..3}:7470"

---
# Source: thresher/templates/services.yaml
apiVersion: v1
kind: Service
metadata:
  name: thresher-0
  labels:
    app.kubernetes.io/name: thresher
    app.kubernetes.io/instance: "thresher"
spec:
  # Workers look names up as IPv4.
  ipFamilies: [IPv4]
  selector:
    app.kubernetes.io/name: thresher
    app.kubernetes.io/instance: "thresher"
    thresher/shard: thresher-0
  ports:
    - name: shard
      port: 7470
      targetPort: shard
---
# Source: thresher/templates/services.yaml
apiVersion: v1
kind: Service
metadata:
  name: thresher-1
  labels:
    app.kubernetes.io/name: thresher
    app.kubernetes.io/instance: "thresher"
spec:
  # Workers look names up as IPv4.
  ipFamilies: [IPv4]
  selector:
    app.kubernetes.io/name: thresher
    app.kubernetes.io/instance: "thresher"
    thresher/shard: thresher-1
  ports:
    - name: shard
      port: 7470
      targetPort: shard
---
# Source: thresher/templates/services.yaml
apiVersion: v1
kind: Service
metadata:
  name: thresher-2
  labels:
    app.kubernetes.io/name: thresher
    app.kubernetes.io/instance: "thresher"
spec:
  # Workers look names up as IPv4.
  ipFamilies: [IPv4]
  selector:
    app.kubernetes.io/name: thresher
    app.kubernetes.io/instance: "thresher"
    thresher/shard: thresher-2
  ports:
    - name: shard
      port: 7470
      targetPort: shard
---
# Source: thresher/templates/services.yaml
apiVersion: v1
kind: Service
metadata:
  name: thresher-3
  labels:
    app.kubernetes.io/name: thresher
    app.kubernetes.io/instance: "thresher"
spec:
  # Workers look names up as IPv4.
  ipFamilies: [IPv4]
  selector:
    app.kubernetes.io/name: thresher
    app.kubernetes.io/instance: "thresher"
    thresher/shard: thresher-3
  ports:
    - name: shard
      port: 7470
      targetPort: shard

---
# Source: thresher/templates/deployments.yaml
apiVersion: apps/v1
kind: Deployment
metadata:
  name: thresher-0
  labels:
    app.kubernetes.io/name: thresher
    app.kubernetes.io/instance: "thresher"
spec:
  # Two pods under one name would split a job's workers between them.
  replicas: 1
  strategy:
    type: Recreate
  selector:
    matchLabels:
      app.kubernetes.io/name: thresher
      app.kubernetes.io/instance: "thresher"
      thresher/shard: thresher-0
  template:
    metadata:
      labels:
        app.kubernetes.io/name: thresher
        app.kubernetes.io/instance: "thresher"
        thresher/shard: thresher-0
    spec:
      automountServiceAccountToken: false
      # Service links would set THRESHER_* variables, which the program reads as flags.
      enableServiceLinks: false
      terminationGracePeriodSeconds: 10
      securityContext:
        fsGroup: 65532
        runAsGroup: 65532
        runAsNonRoot: true
        runAsUser: 65532
        seccompProfile:
          type: RuntimeDefault
      containers:
        - name: shard
          image: "thresher:0.1.0"
          imagePullPolicy: IfNotPresent
          args:
            - serve
            - --listen=0.0.0.0:7470
            - --metrics-listen=0.0.0.0:7471
            - --key=/run/thresher/shard.key
            - --allowed-keys=/run/thresher/allowed.pub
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
            limits:
              memory: 4Gi
            requests:
              cpu: 500m
              memory: 1Gi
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
      volumes:
        - name: keys
          secret:
            secretName: thresher-shard-keys
            defaultMode: 288 # 0440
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
                    app.kubernetes.io/name: thresher
                    app.kubernetes.io/instance: "thresher"
      topologySpreadConstraints:
        - topologyKey: topology.kubernetes.io/zone
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              app.kubernetes.io/name: thresher
              app.kubernetes.io/instance: "thresher"
      # The default of 300 s would use up the workers' whole timeout.
      tolerations:
        - key: node.kubernetes.io/unreachable
          operator: Exists
          effect: NoExecute
          tolerationSeconds: 10
        - key: node.kubernetes.io/not-ready
          operator: Exists
          effect: NoExecute
          tolerationSeconds: 10
---
# Source: thresher/templates/deployments.yaml
apiVersion: apps/v1
kind: Deployment
metadata:
  name: thresher-1
  labels:
    app.kubernetes.io/name: thresher
    app.kubernetes.io/instance: "thresher"
spec:
  # Two pods under one name would split a job's workers between them.
  replicas: 1
  strategy:
    type: Recreate
  selector:
    matchLabels:
      app.kubernetes.io/name: thresher
      app.kubernetes.io/instance: "thresher"
      thresher/shard: thresher-1
  template:
    metadata:
      labels:
        app.kubernetes.io/name: thresher
        app.kubernetes.io/instance: "thresher"
        thresher/shard: thresher-1
    spec:
      automountServiceAccountToken: false
      # Service links would set THRESHER_* variables, which the program reads as flags.
      enableServiceLinks: false
      terminationGracePeriodSeconds: 10
      securityContext:
        fsGroup: 65532
        runAsGroup: 65532
        runAsNonRoot: true
        runAsUser: 65532
        seccompProfile:
          type: RuntimeDefault
      containers:
        - name: shard
          image: "thresher:0.1.0"
          imagePullPolicy: IfNotPresent
          args:
            - serve
            - --listen=0.0.0.0:7470
            - --metrics-listen=0.0.0.0:7471
            - --key=/run/thresher/shard.key
            - --allowed-keys=/run/thresher/allowed.pub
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
            limits:
              memory: 4Gi
            requests:
              cpu: 500m
              memory: 1Gi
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
      volumes:
        - name: keys
          secret:
            secretName: thresher-shard-keys
            defaultMode: 288 # 0440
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
                    app.kubernetes.io/name: thresher
                    app.kubernetes.io/instance: "thresher"
      topologySpreadConstraints:
        - topologyKey: topology.kubernetes.io/zone
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              app.kubernetes.io/name: thresher
              app.kubernetes.io/instance: "thresher"
      # The default of 300 s would use up the workers' whole timeout.
      tolerations:
        - key: node.kubernetes.io/unreachable
          operator: Exists
          effect: NoExecute
          tolerationSeconds: 10
        - key: node.kubernetes.io/not-ready
          operator: Exists
          effect: NoExecute
          tolerationSeconds: 10
---
# Source: thresher/templates/deployments.yaml
apiVersion: apps/v1
kind: Deployment
metadata:
  name: thresher-2
  labels:
    app.kubernetes.io/name: thresher
    app.kubernetes.io/instance: "thresher"
spec:
  # Two pods under one name would split a job's workers between them.
  replicas: 1
  strategy:
    type: Recreate
  selector:
    matchLabels:
      app.kubernetes.io/name: thresher
      app.kubernetes.io/instance: "thresher"
      thresher/shard: thresher-2
  template:
    metadata:
      labels:
        app.kubernetes.io/name: thresher
        app.kubernetes.io/instance: "thresher"
        thresher/shard: thresher-2
    spec:
      automountServiceAccountToken: false
      # Service links would set THRESHER_* variables, which the program reads as flags.
      enableServiceLinks: false
      terminationGracePeriodSeconds: 10
      securityContext:
        fsGroup: 65532
        runAsGroup: 65532
        runAsNonRoot: true
        runAsUser: 65532
        seccompProfile:
          type: RuntimeDefault
      containers:
        - name: shard
          image: "thresher:0.1.0"
          imagePullPolicy: IfNotPresent
          args:
            - serve
            - --listen=0.0.0.0:7470
            - --metrics-listen=0.0.0.0:7471
            - --key=/run/thresher/shard.key
            - --allowed-keys=/run/thresher/allowed.pub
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
            limits:
              memory: 4Gi
            requests:
              cpu: 500m
              memory: 1Gi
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
      volumes:
        - name: keys
          secret:
            secretName: thresher-shard-keys
            defaultMode: 288 # 0440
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
                    app.kubernetes.io/name: thresher
                    app.kubernetes.io/instance: "thresher"
      topologySpreadConstraints:
        - topologyKey: topology.kubernetes.io/zone
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              app.kubernetes.io/name: thresher
              app.kubernetes.io/instance: "thresher"
      # The default of 300 s would use up the workers' whole timeout.
      tolerations:
        - key: node.kubernetes.io/unreachable
          operator: Exists
          effect: NoExecute
          tolerationSeconds: 10
        - key: node.kubernetes.io/not-ready
          operator: Exists
          effect: NoExecute
          tolerationSeconds: 10
---
# Source: thresher/templates/deployments.yaml
apiVersion: apps/v1
kind: Deployment
metadata:
  name: thresher-3
  labels:
    app.kubernetes.io/name: thresher
    app.kubernetes.io/instance: "thresher"
spec:
  # Two pods under one name would split a job's workers between them.
  replicas: 1
  strategy:
    type: Recreate
  selector:
    matchLabels:
      app.kubernetes.io/name: thresher
      app.kubernetes.io/instance: "thresher"
      thresher/shard: thresher-3
  template:
    metadata:
      labels:
        app.kubernetes.io/name: thresher
        app.kubernetes.io/instance: "thresher"
        thresher/shard: thresher-3
    spec:
      automountServiceAccountToken: false
      # Service links would set THRESHER_* variables, which the program reads as flags.
      enableServiceLinks: false
      terminationGracePeriodSeconds: 10
      securityContext:
        fsGroup: 65532
        runAsGroup: 65532
        runAsNonRoot: true
        runAsUser: 65532
        seccompProfile:
          type: RuntimeDefault
      containers:
        - name: shard
          image: "thresher:0.1.0"
          imagePullPolicy: IfNotPresent
          args:
            - serve
            - --listen=0.0.0.0:7470
            - --metrics-listen=0.0.0.0:7471
            - --key=/run/thresher/shard.key
            - --allowed-keys=/run/thresher/allowed.pub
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
            limits:
              memory: 4Gi
            requests:
              cpu: 500m
              memory: 1Gi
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
      volumes:
        - name: keys
          secret:
            secretName: thresher-shard-keys
            defaultMode: 288 # 0440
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
                    app.kubernetes.io/name: thresher
                    app.kubernetes.io/instance: "thresher"
      topologySpreadConstraints:
        - topologyKey: topology.kubernetes.io/zone
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              app.kubernetes.io/name: thresher
              app.kubernetes.io/instance: "thresher"
      # The default of 300 s would use up the workers' whole timeout.
      tolerations:
        - key: node.kubernetes.io/unreachable
          operator: Exists
          effect: NoExecute
          tolerationSeconds: 10
        - key: node.kubernetes.io/not-ready
          operator: Exists
          effect: NoExecute
          tolerationSeconds: 10
