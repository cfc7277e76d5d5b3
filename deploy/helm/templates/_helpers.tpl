{{/* A StatefulSet's name has at most 52 characters, and the longest suffix is "-postgresql". */}}
{{- define "meshplan.name" -}}
{{- $name := .Release.Name }}
{{- if not (contains "meshplan" $name) }}{{ $name = print $name "-meshplan" }}{{ end }}
{{- if gt (len $name) 41 }}{{ fail (print "the name " $name " has more than 41 characters") }}{{ end }}
{{- $name }}
{{- end }}

{{/* Takes (list $ COMPONENT). */}}
{{- define "meshplan.labels" -}}
app.kubernetes.io/name: meshplan
app.kubernetes.io/instance: {{ (first .).Release.Name | quote }}
app.kubernetes.io/component: {{ last . }}
{{- end }}

{{/* Takes (list $ IMAGE). */}}
{{- define "meshplan.image" -}}
{{ print (last .).repository ":" ((last .).tag | default (first .).Chart.AppVersion) | quote }}
{{- end }}

{{/* Fields of a pod in the "restricted" Pod Security Standard. Takes (list $ USER). */}}
{{- define "meshplan.pod" -}}
automountServiceAccountToken: false
enableServiceLinks: false
securityContext:
  runAsNonRoot: true
  runAsUser: {{ last . }}
  runAsGroup: {{ last . }}
  fsGroup: {{ last . }}
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile: {type: RuntimeDefault}
{{- with (first .).Values.imagePullSecrets }}
imagePullSecrets:
  {{- range . }}
  - name: {{ quote . }}
  {{- end }}
{{- end }}
{{- end }}

{{/* Fields of such a pod's container. */}}
{{- define "meshplan.container" -}}
imagePullPolicy: {{ .Values.imagePullPolicy }}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
{{- end }}

{{/* Takes the health port. The server itself waits two minutes for LibTorch to load. */}}
{{- define "meshplan.probes" -}}
startupProbe:
  grpc: {port: {{ . }}, service: liveness}
  periodSeconds: 2
  timeoutSeconds: 2
  failureThreshold: 90
livenessProbe:
  grpc: {port: {{ . }}, service: liveness}
  timeoutSeconds: 5
readinessProbe:
  grpc: {port: {{ . }}}
  periodSeconds: 5
  timeoutSeconds: 3
  failureThreshold: 2
{{- end }}

{{/* The spec of a claim. Takes a `volume` of the values. */}}
{{- define "meshplan.claim" -}}
accessModes: [ReadWriteOnce]
resources:
  requests: {storage: {{ quote .size }}}
{{- with .storageClass }}
storageClassName: {{ quote . }}
{{- end }}
{{- end }}

{{/* Empty if the store is PostgreSQL. */}}
{{- define "meshplan.sqlite" -}}
{{ if not (or .Values.postgresql.urlSecret .Values.postgresql.bundled.enabled) }}true{{ end }}
{{- end }}
