{{- /* Rules between values. The schema could say them too, but its messages would not help. */}}
{{- with .Values }}
  {{- if and (gt (int .server.replicas) 1) (include "meshplan.sqlite" $) }}
    {{- fail "more than one replica needs PostgreSQL: set postgresql.urlSecret or postgresql.bundled.enabled" }}
  {{- end }}
  {{- if and .postgresql.bundled.enabled .postgresql.urlSecret }}
    {{- fail "set postgresql.urlSecret or postgresql.bundled.enabled, not both" }}
  {{- end }}
  {{- if and .postgresql.bundled.enabled (not .postgresql.bundled.passwordSecret) }}
    {{- fail "the bundled PostgreSQL needs postgresql.bundled.passwordSecret" }}
  {{- end }}
  {{- if and .security.clientCaSecret (not .security.tlsSecret) }}
    {{- fail "client certificates need security.tlsSecret" }}
  {{- end }}
  {{- if not (or .security.insecure (and .security.tlsSecret (or .security.tokensSecret .security.clientCaSecret))) }}
    {{- fail "set security.tlsSecret with security.tokensSecret or security.clientCaSecret, or else security.insecure" }}
  {{- end }}
  {{- if and .gpuWorkers.replicas (not (and .gpuWorkers.tlsSecret .gpuWorkers.serverTlsSecret)) }}
    {{- fail "GPU workers need gpuWorkers.tlsSecret and gpuWorkers.serverTlsSecret" }}
  {{- end }}
{{- end }}
