chart: cilium
repository: https://helm.cilium.io
version: {{ addon.version or "1.20.2" }}
namespace: kube-system
values:
  # Each node's subnet is the one that kprov gave its Node.
  ipam: { mode: kubernetes }
  # The node's own balancer, since no Service works before Cilium does.
  k8sServiceHost: 127.0.0.1
  k8sServicePort: 6444
  kubeProxyReplacement: {{ network.replace_kube_proxy }}
  operator:
    # Each replica needs a node of its own.
    replicas: {{ 2 if untainted_node_count > 1 else 1 }}
    # This replaces the chart's list. Tolerating every taint would put a replica back on a drained node.
    tolerations:
      - { key: node-role.kubernetes.io/control-plane, operator: Exists }
      - { key: node-role.kubernetes.io/ingress, operator: Exists }
      - { key: node.kubernetes.io/not-ready, operator: Exists }
      - { key: node.cloudprovider.kubernetes.io/uninitialized, operator: Exists }
  rollOutCiliumPods: true
{% if not network.replace_kube_proxy %}
  # For the host ports of ingress.
  cni: { chainingMode: portmap }
{% endif %}
{% if network.mtu %}
  # Cilium takes that of the link, and subtracts its own headers.
  MTU: {{ network.mtu + (50 if network.routing == "vxlan" else 0) }}
{% endif %}
{% if network.pods6 %}
  ipv6: { enabled: true }
{% endif %}
{% if network.routing == "direct" %}
  routingMode: native
  autoDirectNodeRoutes: true
  ipv4NativeRoutingCIDR: {{ network.pods }}
{% if network.pods6 %}
  ipv6NativeRoutingCIDR: {{ network.pods6 }}
{% endif %}
{% endif %}
