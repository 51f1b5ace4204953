{{- $policy := .Values.networkPolicy }}
{{- $ownNats := not .Values.nats.external.url }}
{{- $nats := list . "nats" }}
{{- if $policy.enabled }}
{{- if not (or $ownNats $policy.egress) }}
{{- fail "The network policies would keep workers from nats.external.url. Add a rule for it to networkPolicy.egress." }}
{{- end }}

{{- range $kind := list "gateway" "invoker" }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {{- include "mcpyard.metadata" (list $ $kind) | nindent 2 }}
spec:
  podSelector:
    matchLabels: {{- include "mcpyard.selector" (list $ $kind) | nindent 6 }}
  policyTypes: [Ingress, Egress]
  {{- $ingress := list }}
  {{- if eq $kind "gateway" }}
  {{- $ingress = append $ingress (dict "from" $policy.callers "ports" (list (dict "port" 8420))) }}
  {{- end }}
  {{- if $policy.monitoring }}
  {{- $ingress = append $ingress (dict "from" $policy.monitoring "ports" (list (dict "port" 8421))) }}
  {{- end }}
  ingress: {{ toJson $ingress }}
  egress:
    - ports: [{ port: 53, protocol: UDP }, { port: 53, protocol: TCP }]
    {{- if $ownNats }}
    - ports: [{ port: 4222 }]
      to:
        - podSelector:
            matchLabels: {{- include "mcpyard.selector" $nats | nindent 14 }}
    {{- end }}
    {{- range concat $policy.egress (ternary $policy.upstreams list (eq $kind "invoker")) }}
    - {{ toJson . }}
    {{- end }}
{{- end }}

{{- if $ownNats }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {{- include "mcpyard.metadata" $nats | nindent 2 }}
spec:
  podSelector:
    matchLabels: {{- include "mcpyard.selector" $nats | nindent 6 }}
  policyTypes: [Ingress, Egress]
  ingress:
    - ports: [{ port: 4222 }]
      from:
        {{- range list "gateway" "invoker" "auditor" }}
        - podSelector:
            matchLabels: {{- include "mcpyard.selector" (list $ .) | nindent 14 }}
        {{- end }}
    - ports: [{ port: 6222 }]
      from:
        - podSelector:
            matchLabels: {{- include "mcpyard.selector" $nats | nindent 14 }}
  egress:
    - ports: [{ port: 53, protocol: UDP }, { port: 53, protocol: TCP }]
    - ports: [{ port: 6222 }]
      to:
        - podSelector:
            matchLabels: {{- include "mcpyard.selector" $nats | nindent 14 }}
{{- end }}
{{- end }}
