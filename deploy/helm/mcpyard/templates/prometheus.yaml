{{- if .Values.prometheus.enabled }}
{{- $metadata := include "mcpyard.metadata" (list . "workers") | fromYaml | merge (dict "labels" .Values.prometheus.labels) }}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata: {{ toJson $metadata }}
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: mcpyard
      app.kubernetes.io/instance: {{ quote .Release.Name }}
  podMetricsEndpoints: [{ port: monitor, interval: 15s }]
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata: {{ toJson $metadata }}
spec: {{- .Files.Get "files/alerts.yaml" | nindent 2 }}
{{- end }}
