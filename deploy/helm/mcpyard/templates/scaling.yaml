{{- range $kind := list "gateway" "invoker" }}
{{- with (get $.Values $kind).autoscaling }}
{{- if .enabled }}
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata: {{- include "mcpyard.metadata" (list $ $kind) | nindent 2 }}
spec:
  scaleTargetRef: { apiVersion: apps/v1, kind: Deployment, name: {{ include "mcpyard.name" $ }}-{{ $kind }} }
  minReplicas: {{ .minReplicas }}
  maxReplicas: {{ .maxReplicas }}
  metrics:
    - type: Resource
      resource: { name: cpu, target: { type: Utilization, averageUtilization: {{ .cpuPercent }} } }
  behavior:
    scaleDown: # slowly, since a worker that goes takes its streams or its sessions with it
      stabilizationWindowSeconds: 900
      policies: [{ type: Pods, value: 1, periodSeconds: 300 }]
{{- end }}
{{- end }}
{{- end }}

{{- range $component := list "gateway" "invoker" (ternary "nats" "" (empty .Values.nats.external.url)) | compact }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {{- include "mcpyard.metadata" (list $ $component) | nindent 2 }}
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {{- include "mcpyard.selector" (list $ $component) | nindent 6 }}
{{- end }}
