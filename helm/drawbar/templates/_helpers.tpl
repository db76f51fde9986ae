{{/* The stem of every object's name. A Service's name must start with a letter. */}}
{{- define "drawbar.name" -}}
{{- $name := .Release.Name | replace "." "-" -}}
{{- ternary $name (printf "drawbar-%s" $name) (hasPrefix "drawbar" $name) | trunc 50 | trimSuffix "-" -}}
{{- end }}

{{- define "drawbar.selector" -}}
app.kubernetes.io/name: drawbar
app.kubernetes.io/instance: {{ .Release.Name | quote }}
app.kubernetes.io/component: operator
{{- end }}

{{- define "drawbar.labels" -}}
app.kubernetes.io/name: drawbar
app.kubernetes.io/instance: {{ .Release.Name | quote }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}

{{- define "drawbar.trainerImage" -}}
{{ .Values.trainerImage.repository }}:{{ .Values.trainerImage.tag | default .Chart.AppVersion | toString }}
{{- end }}

{{- define "drawbar.settings" -}}
{{- $name := include "drawbar.name" . -}}
{{- $settings := pick .Values "namespaces" "simulatedGpus" "levels" "silenceTimeout" "growAfter" "stragglerAfter" "progressInterval" "auditInterval" "logLevel" -}}
{{- $_ := set $settings "name" $name -}}
{{- $_ := set $settings "namespace" .Release.Namespace -}}
{{- $_ := set $settings "agentAddress" (printf "%s.%s.svc:8443" $name .Release.Namespace) -}}
{{- $_ := set $settings "trainerImage" (include "drawbar.trainerImage" .) -}}
{{- $_ := set $settings "trainerPullPolicy" .Values.trainerImage.pullPolicy -}}
{{- $_ := set $settings "trainerPullSecrets" .Values.trainerImage.pullSecrets -}}
{{- toJson $settings -}}
{{- end }}

{{- define "drawbar.subject" -}}
subjects:
  - kind: ServiceAccount
    name: {{ include "drawbar.name" . }}
    namespace: {{ .Release.Namespace | quote }}
{{- end }}
