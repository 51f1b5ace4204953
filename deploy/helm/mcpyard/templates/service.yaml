{{- $gateway := list . "gateway" }}
apiVersion: v1
kind: Service
metadata: {{- include "mcpyard.metadata" $gateway | nindent 2 }}
spec:
  type: {{ .Values.service.type }}
  selector: {{- include "mcpyard.selector" $gateway | nindent 4 }}
  ports:
    - { name: http, port: {{ .Values.service.port }}, targetPort: http }

{{- with .Values.ingress }}
{{- if .enabled }}
---
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata: {{- include "mcpyard.metadata" $gateway | nindent 2 }}
  annotations: {{ toJson .annotations }}
spec:
  {{- with .className }}
  ingressClassName: {{ quote . }}
  {{- end }}
  {{- if .tlsSecret }}
  tls: [{ hosts: [{{ quote .host }}], secretName: {{ quote .tlsSecret }} }]
  {{- end }}
  rules:
    - host: {{ required "Set ingress.host to the name that callers use." .host | quote }}
      http:
        paths:
          - path: /
            pathType: Prefix
            backend:
              service: { name: {{ include "mcpyard.name" $ }}-gateway, port: { name: http } }
{{- end }}
{{- end }}
