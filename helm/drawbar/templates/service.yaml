apiVersion: v1
kind: Service
metadata:
  name: {{ include "drawbar.name" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "drawbar.selector" . | nindent 4 }}
spec:
  selector: {{- include "drawbar.selector" . | nindent 4 }}
  ports:
    - {name: agents, port: 8443, targetPort: agents}
    - {name: metrics, port: 8080, targetPort: metrics}
