apiVersion: apiserver.config.k8s.io/v1
kind: AuthorizationConfiguration
authorizers:
{% for expression in cluster.revocations.expressions %}
  # Only revoked certificates match, and `failurePolicy` denies them.
  - type: Webhook
    name: revoked-{{ loop.index }}
    webhook:
      timeout: 1s
      failurePolicy: Deny
      subjectAccessReviewVersion: v1
      matchConditionSubjectAccessReviewVersion: v1
      connectionInfo: { type: KubeConfigFile, kubeConfigFile: /etc/kprov/revoked.conf }
      matchConditions:
        - expression: "request.extra[?'authentication.kubernetes.io/credential-id'].orValue([]).exists(id, id.startsWith('X509SHA256='))"
        - expression: {{ expression }}
{% endfor %}
  - { type: Node, name: node }
  - { type: RBAC, name: rbac }
