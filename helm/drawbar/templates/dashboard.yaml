{{- if .Values.dashboard.enabled }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "drawbar.name" . }}-dashboards
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- merge (dict) .Values.dashboard.labels (include "drawbar.labels" . | fromYaml) | toYaml | nindent 4 }}
  annotations: {{- toYaml .Values.dashboard.annotations | nindent 4 }}
data: {{- (.Files.Glob "dashboards/*.json").AsConfig | nindent 2 }}
{{- end }}
