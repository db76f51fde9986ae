{{- if .Values.networkPolicy.enabled }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ include "drawbar.name" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "drawbar.labels" . | nindent 4 }}
spec:
  podSelector:
    matchLabels: {{- include "drawbar.selector" . | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: agents}]
      from:
        - podSelector:
            matchExpressions: [{key: drawbar.dev/job, operator: Exists}]
          {{- if .Values.namespaces }}
          namespaceSelector:
            matchExpressions:
              - {key: kubernetes.io/metadata.name, operator: In, values: {{ toJson .Values.namespaces }}}
          {{- else }}
          namespaceSelector: {}
          {{- end }}
    - ports: [{port: metrics}]
      from: {{- toYaml .Values.networkPolicy.metricsFrom | nindent 8 }}
{{- end }}
