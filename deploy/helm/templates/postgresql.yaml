{{- $name := print (include "meshplan.name" .) "-postgresql" }}
{{- $labels := include "meshplan.labels" (list . "postgresql") }}
{{- $database := .Values.postgresql.bundled }}
{{- if $database.enabled }}
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: {{ $name }}
  labels: {{- $labels | nindent 4 }}
spec:
  serviceName: {{ $name }}
  selector:
    matchLabels: {{- $labels | nindent 6 }}
  template:
    metadata:
      labels: {{- $labels | nindent 8 }}
    spec:
      {{- /* 999 is the user postgres of the official image. */}}
      {{- include "meshplan.pod" (list . 999) | nindent 6 }}
      containers:
        - name: postgresql
          image: {{ quote $database.image }}
          {{- include "meshplan.container" . | nindent 10 }}
          env:
            - {name: PGDATA, value: /var/lib/postgresql/pgdata}
            - {name: POSTGRES_USER, value: meshplan}
            - name: POSTGRES_PASSWORD
              valueFrom:
                secretKeyRef: {name: {{ quote $database.passwordSecret }}, key: password}
          ports:
            - {name: postgresql, containerPort: 5432}
          readinessProbe:
            # By TCP, since the image first runs a server on a socket alone, to set itself up.
            exec: {command: [pg_isready, --host=127.0.0.1, --username=meshplan]}
            periodSeconds: 5
            timeoutSeconds: 3
          resources: {{ toJson $database.resources }}
          volumeMounts:
            - {name: data, mountPath: /var/lib/postgresql}
            - {name: run, mountPath: /var/run/postgresql}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - {name: run, emptyDir: {}}
        - {name: tmp, emptyDir: {}}
  volumeClaimTemplates:
    - metadata: {name: data}
      spec: {{- include "meshplan.claim" $database.volume | nindent 8 }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}
  labels: {{- $labels | nindent 4 }}
spec:
  selector: {{- $labels | nindent 4 }}
  ports:
    - {name: postgresql, port: 5432}
{{- end }}
