{{- if .Values.alerts.enabled }}
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ include "drawbar.name" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- merge (dict) .Values.alerts.labels (include "drawbar.labels" . | fromYaml) | toYaml | nindent 4 }}
spec: {{- .Files.Get "alerts/drawbar.yaml" | nindent 2 }}
{{- end }}
