{{- $name := include "meshplan.name" . }}
{{- $labels := include "meshplan.labels" (list . "server") }}
{{- $sqlite := include "meshplan.sqlite" . }}
{{- $server := .Values.server }}
{{- $security := .Values.security }}
{{- $postgresql := .Values.postgresql }}
{{- $secrets := dict "tls" $security.tlsSecret "tokens" $security.tokensSecret "clients" $security.clientCaSecret }}
{{- $workers := list }}
{{- range until (int .Values.gpuWorkers.replicas) }}
  {{- $workers = append $workers (printf "%s-gpu-%d.%s-gpu.%s.svc:50052" $name . $name $.Release.Namespace) }}
  {{- $_ := set $secrets "workers" $.Values.gpuWorkers.serverTlsSecret }}
{{- end }}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $name }}
  labels: {{- $labels | nindent 4 }}
spec:
  replicas: {{ $server.replicas }}
  {{- if $sqlite }}
  strategy: {type: Recreate} # One server at a time has the file.
  {{- else }}
  strategy:
    type: RollingUpdate
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
  {{- end }}
  selector:
    matchLabels: {{- $labels | nindent 6 }}
  template:
    metadata:
      labels: {{- $labels | nindent 8 }}
      annotations: {{ toJson $server.podAnnotations }}
    spec:
      {{- include "meshplan.pod" (list . 65532) | nindent 6 }}
      terminationGracePeriodSeconds: {{ add $server.shutdownGraceSeconds 15 }}
      nodeSelector: {{ toJson $server.nodeSelector }}
      tolerations: {{ toJson $server.tolerations }}
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {{- $labels | nindent 14 }}
      containers:
        - name: server
          image: {{ include "meshplan.image" (list . .Values.image) }}
          {{- include "meshplan.container" . | nindent 10 }}
          command: [meshplan-server]
          args:
            - --listen=0.0.0.0:50051
            - --health_listen=0.0.0.0:50061
            - --workers={{ $server.workers }}
            - --worker_memory={{ $server.workerMemory }}
            - --shutdown_grace={{ $server.shutdownGraceSeconds }}s
            - --log_level={{ $server.logLevel }}
            {{- if $sqlite }}
            - --store=/var/lib/meshplan/plans.db
            {{- else if $postgresql.urlSecret }}
            - --fromenv=store
            {{- else }}
            - --store=postgresql://meshplan@{{ $name }}-postgresql.{{ .Release.Namespace }}.svc/meshplan
            {{- end }}
            {{- if $security.tlsSecret }}
            - --tls_cert=/etc/meshplan/tls/tls.crt
            - --tls_key=/etc/meshplan/tls/tls.key
            {{- end }}
            {{- if $security.tokensSecret }}
            - --tokens=/etc/meshplan/tokens/tokens
            {{- end }}
            {{- if $security.clientCaSecret }}
            - --tls_ca=/etc/meshplan/clients/ca.crt
            {{- end }}
            {{- if $security.insecure }}
            - --insecure
            {{- end }}
            {{- if $workers }}
            - --remote_workers={{ join "," $workers }}
            - --worker_tls_cert=/etc/meshplan/workers/tls.crt
            - --worker_tls_key=/etc/meshplan/workers/tls.key
            - --worker_tls_ca=/etc/meshplan/workers/ca.crt
            {{- end }}
            {{- if $server.metrics }}
            - --metrics_listen=0.0.0.0:9090
            - --insecure_metrics
            {{- end }}
            {{- range $server.flags }}
            - {{ quote . }}
            {{- end }}
          {{- if $postgresql.urlSecret }}
          env:
            - name: FLAGS_store
              valueFrom:
                secretKeyRef: {name: {{ quote $postgresql.urlSecret }}, key: url}
          {{- else if $postgresql.bundled.enabled }}
          env:
            - name: PGPASSWORD
              valueFrom:
                secretKeyRef: {name: {{ quote $postgresql.bundled.passwordSecret }}, key: password}
          {{- end }}
          ports:
            - {name: grpc, containerPort: 50051}
            {{- if $server.metrics }}
            - {name: metrics, containerPort: 9090}
            {{- end }}
          {{- include "meshplan.probes" 50061 | nindent 10 }}
          resources: {{ toJson $server.resources }}
          volumeMounts:
            - {name: tmp, mountPath: /tmp} # For the workers' sockets.
            {{- if $sqlite }}
            - {name: store, mountPath: /var/lib/meshplan}
            {{- end }}
            {{- range $folder, $secret := $secrets }}{{ if $secret }}
            - {name: {{ $folder }}, mountPath: /etc/meshplan/{{ $folder }}, readOnly: true}
            {{- end }}{{ end }}
      volumes:
        - {name: tmp, emptyDir: {}}
        {{- if $sqlite }}
        - {name: store, persistentVolumeClaim: {claimName: {{ $name }}}}
        {{- end }}
        {{- range $folder, $secret := $secrets }}{{ if $secret }}
        - {name: {{ $folder }}, secret: {secretName: {{ quote $secret }}}}
        {{- end }}{{ end }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}
  labels: {{- $labels | nindent 4 }}
spec:
  clusterIP: None # A cluster IP would balance connections, and a client has only one.
  selector: {{- $labels | nindent 4 }}
  ports:
    - {name: grpc, port: 50051}
    {{- if $server.metrics }}
    - {name: metrics, port: 9090}
    {{- end }}
{{- if gt (int $server.replicas) 1 }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ $name }}
  labels: {{- $labels | nindent 4 }}
spec:
  maxUnavailable: 1
  # No replica is ready while the database is away, which must not keep a node from draining.
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{- $labels | nindent 6 }}
{{- end }}
{{- if $sqlite }}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: {{ $name }}
  labels: {{- $labels | nindent 4 }}
  annotations: {helm.sh/resource-policy: keep}
spec: {{- include "meshplan.claim" .Values.sqlite.volume | nindent 2 }}
{{- end }}
