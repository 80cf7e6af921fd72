{% for name, port_name, port, nodes in [
    ["kube-etcd", "http-metrics", 2381, cluster.etcd | selectattr("name", "in", cluster.peers | map(attribute="name") | list)],
    ["kube-controller-manager", "https-metrics", 10257, cluster.masters],
    ["kube-scheduler", "https-metrics", 10259, cluster.masters],
    ["kube-proxy", "http-metrics", 10249, cluster.peers if cluster.kube_proxy else []],
] if cluster.exposes_metrics and nodes | list %}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ name ~ "-metrics" }}
  namespace: kube-system
  labels: { app.kubernetes.io/name: {{ name }}, jobLabel: {{ name }} }
spec:
  clusterIP: None
  ports: [{ name: {{ port_name }}, port: {{ port }} }]
---
# Kubernetes mirrors this to EndpointSlices, so Prometheus finds it in either role.
apiVersion: v1
kind: Endpoints
metadata:
  name: {{ name ~ "-metrics" }}
  namespace: kube-system
  labels: { app.kubernetes.io/name: {{ name }} }
subsets:
  - ports: [{ name: {{ port_name }}, port: {{ port }} }]
    addresses:
{% for member in nodes %}
      - { ip: {{ member.address }}, nodeName: {{ member.name }} }
{% endfor %}
{% endfor %}
