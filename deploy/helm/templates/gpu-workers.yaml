{{- $name := print (include "meshplan.name" .) "-gpu" }}
{{- $labels := include "meshplan.labels" (list . "gpu-worker") }}
{{- $workers := .Values.gpuWorkers }}
{{- if $workers.replicas }}
# The server calls each worker by its own name, which only a StatefulSet's pods have.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: {{ $name }}
  labels: {{- $labels | nindent 4 }}
spec:
  replicas: {{ $workers.replicas }}
  serviceName: {{ $name }}
  podManagementPolicy: Parallel
  selector:
    matchLabels: {{- $labels | nindent 6 }}
  template:
    metadata:
      labels: {{- $labels | nindent 8 }}
      annotations: {{ toJson $workers.podAnnotations }}
    spec:
      {{- include "meshplan.pod" (list . 65532) | nindent 6 }}
      {{- with $workers.runtimeClassName }}
      runtimeClassName: {{ quote . }}
      {{- end }}
      nodeSelector: {{ toJson $workers.nodeSelector }}
      tolerations: {{ toJson $workers.tolerations }}
      containers:
        - name: worker
          image: {{ include "meshplan.image" (list . $workers.image) }}
          {{- include "meshplan.container" . | nindent 10 }}
          command: [meshplan-worker]
          args:
            - --listen=0.0.0.0:50052
            - --health_listen=0.0.0.0:50062
            - --device={{ $workers.device }}
            - --tls_cert=/etc/meshplan/tls/tls.crt
            - --tls_key=/etc/meshplan/tls/tls.key
            - --tls_ca=/etc/meshplan/tls/ca.crt
            {{- range $workers.flags }}
            - {{ quote . }}
            {{- end }}
          ports:
            - {name: grpc, containerPort: 50052}
          {{- include "meshplan.probes" 50062 | nindent 10 }}
          resources: {{ toJson $workers.resources }}
          volumeMounts:
            - {name: tmp, mountPath: /tmp} # For CUDA's cache of kernels.
            - {name: tls, mountPath: /etc/meshplan/tls, readOnly: true}
      volumes:
        - {name: tmp, emptyDir: {}}
        - {name: tls, secret: {secretName: {{ quote $workers.tlsSecret }}}}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}
  labels: {{- $labels | nindent 4 }}
spec:
  clusterIP: None
  selector: {{- $labels | nindent 4 }}
  ports:
    - {name: grpc, port: 50052}
{{- end }}
